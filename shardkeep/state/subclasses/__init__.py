"""Tensor subclasses, which are stored as their inner tensors and other attributes.

Sparse tensors and torch's quantized tensors are stored alike, and count as subclasses here.
"""
