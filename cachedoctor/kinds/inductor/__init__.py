"""Inductor's cache."""
