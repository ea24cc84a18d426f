"""`fix` and `undo`: changing a cache under running jobs, with a journal."""
