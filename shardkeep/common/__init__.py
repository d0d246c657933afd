"""Types, records, threads and tensor helpers that every other package may import."""
