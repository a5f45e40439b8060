"""An inference engine whose KV cache reuse is always on and never changes a bit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from echoic.errors import (
    ArgumentError,
    CheckpointError,
    ConfigError,
    EchoicError,
    EngineError,
    PromptTooLongError,
    RequestError,
    ResultTimeoutError,
)

if TYPE_CHECKING:
    from echoic.config import (
        AutoDecodingConfig,
        CapacitySchedulerPolicy,
        ContextChunkingPolicy,
        DraftTargetDecodingConfig,
        KvCacheConfig,
        MTPDecodingConfig,
        NGramDecodingConfig,
        SchedulerConfig,
    )
    from echoic.guided import GuidedDecodingParams
    from echoic.llm import LLM
    from echoic.lora import LoRARequest
    from echoic.outputs import CacheMiss, CompletionOutput, Logprob, RequestOutput, ToolCall
    from echoic.retention import KvCacheRetentionConfig
    from echoic.sampling_params import SamplingParams
    from echoic.speech.transcription import Segment, Transcription, Word

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "ArgumentError",
    "AutoDecodingConfig",
    "CacheMiss",
    "CapacitySchedulerPolicy",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "ContextChunkingPolicy",
    "DraftTargetDecodingConfig",
    "EchoicError",
    "EngineError",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "KvCacheRetentionConfig",
    "LoRARequest",
    "Logprob",
    "MTPDecodingConfig",
    "NGramDecodingConfig",
    "PromptTooLongError",
    "RequestError",
    "RequestOutput",
    "ResultTimeoutError",
    "SamplingParams",
    "SchedulerConfig",
    "Segment",
    "ToolCall",
    "Transcription",
    "Word",
]


def __getattr__(name: str) -> Any:
    # On first use, so that the command line is up before numpy and the kernels load.
    if name in __all__:
        for module_name in (
            "config",
            "guided",
            "sampling_params",
            "retention",
            "lora",
            "outputs",
            "llm",
            "speech.transcription",
        ):
            module = import_module(f"echoic.{module_name}")
            if hasattr(module, name):
                globals()[name] = value = getattr(module, name)
                return value
    raise AttributeError(f"module 'echoic' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
