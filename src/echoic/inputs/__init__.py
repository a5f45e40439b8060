"""Turning what users give into tokens."""
