"""Keeps working the `dpfix` scripts that were installed with this module as their entry point."""

from dpfix.cli import main

__all__ = ["main"]
