"""`explain`: from a pasted error to its cause."""
