"""Results as text, JSON, GitHub annotations and JUnit XML."""
