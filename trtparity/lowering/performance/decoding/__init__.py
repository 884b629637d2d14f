"""Avoids copies of a KV cache: it is updated in place, and read once by attention."""
