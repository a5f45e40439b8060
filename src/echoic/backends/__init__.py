"""Implementations of `Ops` and `Backend`."""
