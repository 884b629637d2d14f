"""Brings the many spellings of one computation into the one that the later passes know."""
