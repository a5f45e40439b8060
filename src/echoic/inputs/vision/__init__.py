"""Pictures and videos, with a processor for each vision family."""
