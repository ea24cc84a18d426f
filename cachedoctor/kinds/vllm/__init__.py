"""vLLM's compile cache."""
