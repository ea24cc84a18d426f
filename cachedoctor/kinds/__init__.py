"""All knowledge of each kind of cache."""
