"""Arithmetic on dynamic sizes, and on numbers that the model reads from tensors."""
