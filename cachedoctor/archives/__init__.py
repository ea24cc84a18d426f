"""Reading and writing packed caches: tar, zip, OCI images and Mega-Cache blobs."""
