"""The calls that need no process group: `load`, `verify`, `export`, `copy` and pins."""
