"""Builds, tests and times echoic on this machine, offline, and writes one report.

Only the workers import anything beyond the standard library.
"""
