"""A restricted unpickler, which the readers of torch files and of DCP share."""
