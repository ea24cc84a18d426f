"""Files, processes, mounts, rights and the job's interpreter. Nothing here knows a cache."""
