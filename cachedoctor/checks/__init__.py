"""Checks of the host and of the user's source. Those of a cache are with its kind."""
