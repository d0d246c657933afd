"""A restricted unpickler, which the readers of torch files and of DCP share.

It imports and calls nothing that a pickle names. `unpickler` runs the instructions, and leaves a
`Pickled` for each object that is not on the `allow_list`. `objects` then converts those to data, or
refuses them one by one. `costs` keeps both steps within the checkpoint's budget.
"""
