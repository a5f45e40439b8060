"""Changes to the prefix tree in TensorRT-LLM's shape, enough for a router to mirror it."""

import threading
from collections import deque
from itertools import count
from typing import Any

from echoic.cache.manager import KvCache
from echoic.cache.tree import Entry, Node, Observer, Root

_SAFE_IN_JSON = 2**53


def block_hash(node: Node) -> int:
    return int.from_bytes(node.digest[:8])


class EventLog(Observer):
    """Keeps the latest events. Their ids count up by one, so a gap shows that some were lost."""

    def __init__(self, cache: KvCache, size: int, context: int) -> None:
        self._events: deque[dict[str, Any]] = deque(maxlen=size)
        self._changed = threading.Condition()
        self._ids = count()
        self._windows = [kind.rule.reach or context for kind in cache.layout.kinds]
        self._windows.append(0)  # Of snapshots.
        self._add(0, "created", num_blocks_per_cache_level=[cache.pool.total])
        cache.tree.observers.append(self)

    def drain(self, timeout: float) -> list[dict[str, Any]]:
        """For any thread."""
        with self._changed:
            self._changed.wait_for(lambda: self._events, min(timeout, threading.TIMEOUT_MAX))
            events = list(self._events)
            self._events.clear()
        for event in events:  # Here, so that the engine does not pay for it.
            for block in event["data"].get("blocks", ()):
                block["tokens"] = list(map(_describe_token, block["tokens"]))
        return events

    def stored(self, entry: Entry) -> None:
        node, kind = _place(entry)
        parent = node.parent
        is_top = parent is None or (isinstance(parent, Root) and parent.key is None)
        block = {
            "type": "stored_block",
            "block_hash": block_hash(node),
            "tokens": node.tokens,
            "cache_level": 0,
            "priority": entry.priority,
        }
        parent_hash = None if is_top or not parent else block_hash(parent)
        self._add(kind, "stored", parent_hash=parent_hash, blocks=[block])

    def removing(self, entry: Entry) -> None:
        node, kind = _place(entry)
        self._add(kind, "removed", block_hashes=[block_hash(node)])

    def reprioritized(self, entry: Entry, before: int) -> None:
        node, kind = _place(entry)
        change = {"type": "event_diff", "old_value": before, "new_value": entry.priority}
        self._add(kind, "updated", block_hash=block_hash(node), cache_level=None, priority=change)

    def _add(self, kind: int | None, type: str, **data: Any) -> None:
        event = {
            "event_id": next(self._ids),
            "window_size": None if kind is None else self._windows[kind],
            "attention_kind": kind,
            "data": {"type": type, **data},
        }
        with self._changed:
            self._events.append(event)
            self._changed.notify_all()


def _place(entry: Entry) -> tuple[Node, int | None]:
    """Its node, and its kind of self-attention."""
    assert entry.node is not None
    return entry.node, entry.kind if entry.node.parent else None


def _describe_token(token: int) -> dict[str, Any]:
    """A picture's token is no id, but a digest with its place in the tile below that."""
    is_text = token < _SAFE_IN_JSON
    extra = 0 if is_text else token % _SAFE_IN_JSON
    return {"type": "unique_token", "token_id": token * is_text, "token_extra_id": extra}
