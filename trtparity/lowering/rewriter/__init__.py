"""The graph editor, and what applies the frontends and repairs with it."""
