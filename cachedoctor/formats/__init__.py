"""File formats that no one kind of cache owns: bytes in, values out."""
