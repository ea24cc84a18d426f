"""`run` and `env`: starting a job with the hook."""
