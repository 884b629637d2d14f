"""Decides whether a compiled model matches eager."""
