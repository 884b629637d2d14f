"""The `trtparity` command."""

from trtparity.cli.commands import main

__all__ = ["main"]
