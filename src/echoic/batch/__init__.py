"""Batch jobs: their rows, their files and their journal."""
