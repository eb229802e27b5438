"""The `moe-parallel` command: its arguments, and a module for each subcommand."""

from moe_parallel.cli.app import main

__all__ = ["main"]
