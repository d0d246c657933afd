"""Handlers for other libraries' types; see `shardkeep.state.handlers`.

Each module has the name of a library's top-level package, and is imported when a state first holds
an instance of one of that package's classes.
"""
