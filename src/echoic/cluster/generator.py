"""An engine as a stage of Ray Data."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from echoic.batch.jobs import Submitter
from echoic.batch.rows import without_nulls
from echoic.llm import LLM
from echoic.sampling_params import SamplingParams

_NOTHING = {
    "text": "",
    "token_ids": [],
    "finish_reason": "",
    "prompt_tokens": 0,
    "cached_tokens": 0,
    "error": "",
}


class Generator:
    """For `map_batches`: adds each row's result to it. Rows are as in `echoic generate --input`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        *,
        raw: bool = False,
        system: str | None = None,
        **settings: Any,
    ) -> None:
        """`raw` leaves out the chat template, and `settings` are for `LLM`."""
        params = SamplingParams.coerce("sampling_params", sampling_params)
        self._submitter = Submitter(LLM(model, **_within_allotment(settings)), params, raw, system)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Takes and returns a dict of columns."""
        columns = {name: _plain(column) for name, column in batch.items()}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        outcomes = dict(self._submitter.run(enumerate(without_nulls(rows))))
        kept = {f"input_{name}" if name in _NOTHING else name: v for name, v in batch.items()}
        for name, nothing in _NOTHING.items():
            kept[name] = [outcomes[place].get(name, nothing) for place in range(len(rows))]
        return kept


def _within_allotment(settings: dict[str, Any]) -> dict[str, Any]:
    import ray

    from echoic.cluster.connection import Allotment

    if not ray.is_initialized() or not (context := ray.get_runtime_context()).get_actor_id():
        return settings
    given = context.get_assigned_resources()
    return Allotment(given.get("CPU") or 1, int(bool(given.get("GPU")))).alone(settings)


def _plain(value: Any) -> Any:
    """Ray's columns hold NumPy's types, and NaN where a number is missing."""
    if isinstance(value, np.ndarray) and value.ndim >= 3 and value.dtype == np.uint8:
        return value if value.ndim == 3 else list(value)  # Pictures.
    if isinstance(value, list | np.ndarray):
        items = [_plain(item) for item in value]
        if None in [item for item in items if not isinstance(item, np.ndarray)]:
            return [int(v) if isinstance(v, float) and v.is_integer() else v for v in items]
        return items
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and value != value else value
