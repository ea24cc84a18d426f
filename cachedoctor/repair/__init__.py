"""From findings to a plan, a journal and the disk. The only code that changes a cache."""
