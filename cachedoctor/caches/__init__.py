"""The caches that a command was given, and what is known of their entries."""
