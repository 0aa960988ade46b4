"""One reader for each annotation format, all into the one annotation store."""
