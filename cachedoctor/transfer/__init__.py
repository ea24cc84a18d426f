"""`migrate`: copying entries to a folder, an archive, an image or a blob."""
