"""Holds a live state against a saved one, and works out what a restore reads and changes."""
