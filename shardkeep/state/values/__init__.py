"""Encodes and decodes values that hold no tensor, and takes containers apart."""
