"""Rewrites that keep the values and save work. Each lists the conditions under which it does."""
