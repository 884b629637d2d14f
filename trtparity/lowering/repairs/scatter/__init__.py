"""Writes to slices and to indexed places."""
