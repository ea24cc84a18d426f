"""From a pasted error to its cause."""
