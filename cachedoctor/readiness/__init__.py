"""`preflight`: whether this host can compile, and can use a cache."""
