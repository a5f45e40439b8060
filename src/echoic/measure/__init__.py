"""Checking and measuring an engine through its public API."""
