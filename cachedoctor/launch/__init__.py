"""Loading and launching cached kernels in worker processes."""
