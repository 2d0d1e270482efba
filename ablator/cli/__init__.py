"""The command line: one module per command, which parses its arguments, calls `ablator.api` and prints."""

from ablator.cli.program import app, main

__all__ = ["app", "main"]
