"""The names of `tensorrt_llm.llmapi`, so that a script needs only its package's name changed."""

from types import SimpleNamespace
from typing import Any

import echoic
from echoic.errors import ConfigError
from echoic.settings.compatibility import TABLE, Honoured, Refused

__all__ = sorted({*TABLE["classes"], *echoic.__all__})


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'echoic.llmapi' has no attribute {name!r}")
    rule = TABLE["classes"].get(name, Honoured())
    if isinstance(rule, Honoured):
        return getattr(echoic, name)

    # It can be imported. One that is ignored warns where it is passed.
    def initialize(self: SimpleNamespace, *values: Any, **fields: Any) -> None:
        if isinstance(rule, Refused):
            raise ConfigError(f"{name} is not supported: {rule.reason}")
        vars(self).update(fields)

    globals()[name] = type(name, (SimpleNamespace,), {"__init__": initialize})
    return globals()[name]
