"""Tensors that are made of several: subclasses, and sparse and quantized tensors."""
