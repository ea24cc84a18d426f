"""`verify`: loading and launching cached kernels in worker processes."""
