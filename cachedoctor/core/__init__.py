"""What every kind and feature shares: entries, findings, plans and the walk."""
