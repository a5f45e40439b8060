"""The paged KV cache: bookkeeping over integers, with no tensor in sight."""

from echoic.cache.manager import BlockTable, KvCache
from echoic.cache.matching import Hit, Prefetcher
from echoic.cache.tree import common_length

__all__ = ["BlockTable", "Hit", "KvCache", "Prefetcher", "common_length"]
