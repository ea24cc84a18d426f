"""What the caches share that ninja builds: FlashInfer's and tvm-ffi's."""
