"""Triton's cache."""
