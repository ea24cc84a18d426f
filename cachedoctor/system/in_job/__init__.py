"""Scripts that run in the job's interpreter. They import nothing from cachedoctor."""
