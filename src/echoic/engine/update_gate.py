"""Keeps updates of the weights apart from each other, and from work of many requests."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from echoic.errors import RequestError


class UpdateGate:
    def __init__(self) -> None:
        self._entry, self._changed, self._users = threading.Lock(), threading.Condition(), 0
        self._own = threading.local()

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        """For a transcription or a save. Any number may run at once."""
        if getattr(self._own, "is_inside", False):  # A waiting update holds the entry.
            yield
            return
        with self._entry, self._changed:
            self._users += 1
        try:
            self._own.is_inside = True
            yield
        finally:
            self._own.is_inside = False
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    @contextmanager
    def updating(self) -> Iterator[None]:
        if getattr(self._own, "is_inside", False):
            raise RequestError(
                "a transcription's callback cannot wait for an update of the weights"
            )
        with self._entry:
            with self._changed:
                self._changed.wait_for(lambda: not self._users)
            yield
