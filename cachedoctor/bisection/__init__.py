"""`bisect`: finding the entries that make a job fail."""
