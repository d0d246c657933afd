"""Checkpoints that are a folder of files in the other formats, read as one state."""
