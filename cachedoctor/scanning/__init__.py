"""`scan`: checking every entry."""
