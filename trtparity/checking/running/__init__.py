"""Compiles a model so that a check can look inside, and runs it."""
