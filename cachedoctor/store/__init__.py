"""`push`, `pull` and `compact`: sharing entries through a store."""
