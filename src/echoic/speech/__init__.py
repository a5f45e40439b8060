"""Transcription: from a recording of any length to text with times."""
