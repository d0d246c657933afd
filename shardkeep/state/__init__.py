"""Live objects to and from a typed tree of values and tensor pieces. No files, no network."""
