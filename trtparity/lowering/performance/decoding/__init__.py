"""Keeps a KV cache where it lies: updated in place, and read once by attention."""
