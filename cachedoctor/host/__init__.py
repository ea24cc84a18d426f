"""The machine and the job's interpreter: limits, mounts, settings and GPUs."""
