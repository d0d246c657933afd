"""Refusals for libraries that change a model without leaving a type of theirs in it.

Each module has the name of a library's top-level package. Once that is imported, the module's
`check_parameters` sees the parameters of every model in a state.
"""
