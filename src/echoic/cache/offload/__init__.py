"""The tiers behind the pool: the host's memory and the disk."""
