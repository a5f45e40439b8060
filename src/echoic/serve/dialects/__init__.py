"""The bodies and the replies of each API."""
