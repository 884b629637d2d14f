"""Turns a compile into the rows of a report."""
