"""Several engines on the same cores."""

import threading
from time import perf_counter

_SLICE_SECONDS = 0.02  # A change of engine costs the threads a wake-up, and the caches their data.


class TimeSlicer:
    """One engine runs at a time. Those that have work get equal time, however long their steps."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._used: dict[object, float] = {}  # Seconds, for each engine that has work.
        self._owner: object = None
        self._since = 0.0

    def take(self, engine: object) -> None:
        """Before each step. Waits until it is this engine's turn."""
        with self._changed:
            # Time spent idle earns nothing.
            self._used.setdefault(engine, min(self._used.values(), default=0.0))
            if self._owner is engine:
                now = perf_counter()
                self._used[engine] += now - self._since
                self._since = now
                if self._used[engine] <= min(self._used.values()) + _SLICE_SECONDS:
                    return
            if self._owner in (engine, None):
                self._hand_over()
            self._changed.wait_for(lambda: self._owner is engine)

    def leave(self, engine: object) -> None:
        """When it has nothing to run."""
        with self._changed:
            self._used.pop(engine, None)
            if self._owner is engine:
                self._hand_over()

    def _hand_over(self) -> None:
        self._owner = min(self._used, key=self._used.__getitem__, default=None)
        self._since = perf_counter()
        self._changed.notify_all()
