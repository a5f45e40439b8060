"""Recordings, as samples and as an encoder's input."""
