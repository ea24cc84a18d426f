"""`list` and `prune`: what fills a cache, and freeing space."""
