"""From a plan to a journal and the disk. The only code that changes a cache; it knows no kind."""
