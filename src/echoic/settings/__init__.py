"""Checking and spelling settings. Everything else may import this."""
