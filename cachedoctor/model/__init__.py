"""What a cache holds: artifacts, foreign files, findings, and the walk that finds them."""
