"""The `echoic` command."""

from echoic.cli.app import main

__all__ = ["main"]
