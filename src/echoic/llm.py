"""The entry point of the Python API."""

import os
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from echoic.chat.tokenizer import ChatTokenizer
from echoic.config import KvCacheConfig, SchedulerConfig, SpeculativeConfig
from echoic.engine.arguments import EngineArgs
from echoic.engine.build import build_engine
from echoic.engine.client import EngineClient
from echoic.engine.submission import Params, Retentions, Salts, naming_input, wait_for_all
from echoic.graph.adapters import Adapter
from echoic.graph.weights import Floats
from echoic.inputs.prompts import Prompt, is_single
from echoic.lora import LoRARequest
from echoic.outputs import RequestOutput
from echoic.sampling_params import SamplingParams
from echoic.settings.compatibility import missing_attribute, translate
from echoic.settings.validation import check_names, check_type

if TYPE_CHECKING:
    from echoic.chat.templates import ChatOptions, ChatTemplate
    from echoic.engine.pooling.requests import PoolingCall
    from echoic.loading.updates import NewWeights
    from echoic.speech.listener import Listener
    from echoic.speech.transcriber import Transcriber, TranscriptionJob
    from echoic.speech.transcription import Transcription

Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A loaded model with its engine. Any thread may call it. `docs/api.md` has the details."""

    def __init__(
        self,
        /,
        model: str | os.PathLike[str],
        *,
        tokenizer: Any = None,
        revision: str | None = None,
        skip_tokenizer_init: bool = False,
        load_format: str = "auto",
        dtype: str = "auto",
        quantization: str | None = None,
        device: str = "auto",
        backend: str = "auto",
        attn_backend: str = "auto",
        num_threads: int | None = None,
        max_batch_size: int | None = None,
        max_seq_len: int | None = None,
        max_num_tokens: int | None = None,
        enable_chunked_prefill: bool = True,
        kv_cache_config: KvCacheConfig | Mapping[str, Any] | None = None,
        scheduler_config: SchedulerConfig | Mapping[str, Any] | None = None,
        speculative_config: SpeculativeConfig | Mapping[str, Any] | None = None,
        reply_format: str = "auto",
        tensor_parallel_size: int = 1,
        **unknown: Any,
    ) -> None:
        given, names = locals(), EngineArgs.__dataclass_fields__
        settings = translate("LLM", {name: given[name] for name in names} | unknown)
        check_names("LLM", settings, names)
        self.args = EngineArgs(**{name: settings.get(name, "auto") for name in names})
        self._client = build_engine(self.args)
        self._info = self._client.info
        plain = self._info.inputs.tokenizer
        self._tokenizer = ChatTokenizer(plain, self.args.reply_format) if plain else None
        self._lock = threading.Lock()
        self._listener: Listener | None = None

    @property
    def tokenizer(self) -> ChatTokenizer | None:
        """None if none was loaded."""
        return self._tokenizer

    @property
    def fingerprint(self) -> str:
        """Engines with equal fingerprints give equal bits. The first use reads the weights."""
        return self._info.fingerprint()

    @property
    def kernels(self) -> str:
        """The CPU kernel set in use; on the torch back end, `triton` or `flashinfer`."""
        return self._info.kernels

    @property
    def num_threads(self) -> int:
        """The threads that compute, whether given or chosen."""
        return self._info.threads

    @property
    def max_seq_len(self) -> int:
        """The most tokens of a prompt and its output together."""
        return self._info.inputs.max_seq_len

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether the model attends to an encoder, as T5 and Whisper do."""
        return self._info.layout.cross is not None

    @property
    def vocab_size(self) -> int:
        """The width of a row of logits."""
        return self._info.inputs.vocab_size

    @overload
    def generate(
        self, inputs: Prompt, sampling_params: Params = None, **options: Any
    ) -> RequestOutput: ...

    @overload
    def generate(
        self, inputs: Sequence[Prompt], sampling_params: Params = None, **options: Any
    ) -> list[RequestOutput]: ...

    def generate(
        self,
        inputs: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        cache_salt: Salts = None,
        kv_cache_retention_config: Retentions = None,
        lora_request: Adapters = None,
        **unknown: Any,
    ) -> RequestOutput | list[RequestOutput]:
        """One result for one prompt, or a list for a list. If any is invalid, none runs."""
        check_names("generate", translate("generate", unknown), _REQUEST_OPTIONS | {"use_tqdm"})
        single = is_single(inputs)
        prompts = [inputs] if single else list(inputs)
        outputs = self._submit(
            lora_request,
            prompts,
            sampling_params,
            cache_salt,
            kv_cache_retention_config,
            streaming=False,
        )
        wait_for_all(outputs, use_tqdm and not single)
        return outputs[0] if single else outputs

    def generate_async(
        self,
        input: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        streaming: bool = False,
        cache_salt: str | None = None,
        kv_cache_retention_config: Retentions = None,
        lora_request: Adapters = None,
        **unknown: Any,
    ) -> RequestOutput:
        """Starts one request, and returns its result as a future."""
        check_names(
            "generate_async", translate("generate", unknown), _REQUEST_OPTIONS | {"streaming"}
        )
        return self._submit(
            lora_request,
            [input],
            sampling_params,
            cache_salt,
            kv_cache_retention_config,
            streaming=streaming,
        )[0]

    @overload
    def chat(
        self, messages: Conversation, sampling_params: Params = None, **options: Any
    ) -> RequestOutput: ...

    @overload
    def chat(
        self, messages: Sequence[Conversation], sampling_params: Params = None, **options: Any
    ) -> list[RequestOutput]: ...

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        streaming: bool = False,
        use_tqdm: bool = True,
        cache_salt: Salts = None,
        kv_cache_retention_config: Retentions = None,
        lora_request: Adapters = None,
        **unknown: Any,
    ) -> RequestOutput | list[RequestOutput]:
        """Answers one conversation, or a list of them. With `streaming`, it returns at once."""
        check_names("chat", translate("generate", unknown), _REQUEST_OPTIONS | _CHAT_OPTIONS)
        single = not (
            isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        )
        conversations = [messages] if single else messages
        template, options = self._template(
            tools=tools,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            thinking=thinking,
            reasoning_effort=reasoning_effort,
        )
        prompts = [template.prompt(own, options, mm_processor_kwargs) for own in conversations]
        use = template.tool_use(tools, tool_choice, parallel_tool_calls)
        # The template has put the special tokens in.
        outputs = self._submit(
            lora_request,
            prompts,
            sampling_params,
            cache_salt,
            kv_cache_retention_config,
            streaming=streaming,
            tool_use=[use.continuing(c[-1]) for c in conversations]
            if continue_final_message
            else use,
            add_special_tokens=False,
        )
        if not streaming:
            wait_for_all(outputs, use_tqdm and not single)
        return outputs[0] if single else outputs

    def chat_prompt(
        self,
        messages: Conversation,
        *,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The prompt that `chat` would send, with its pictures. It has its special tokens."""
        template, checked = self._template(**options)
        return template.prompt(messages, checked, mm_processor_kwargs)

    def apply_chat_template(
        self,
        messages: Conversation,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
    ) -> str:
        """The text that `chat` would send. Encode it with `add_special_tokens=False`."""
        options = {name: value for name, value in locals().items() if name != "self"}
        return str(self.chat_prompt(**options)["prompt"])

    def embed(
        self,
        inputs: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        cache_salt: str | None = None,
        use_tqdm: bool = True,
        **unknown: Any,
    ) -> Floats:
        """A row for each text or list of token ids, also for a single one."""
        check_names("embed", unknown, LLM.embed.__kwdefaults__ or ())
        options = {"prompt_name": prompt_name, "prompt": prompt, "dimensions": dimensions}
        call = self._client.prepare_pooling(
            "embed", inputs, truncate=truncate, cache_salt=cache_salt, **options
        )
        return self._pool(call, use_tqdm)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        instruction: str | None = None,
        truncate: bool = False,
        cache_salt: str | None = None,
        use_tqdm: bool = True,
        **unknown: Any,
    ) -> Floats:
        """A score for each document, in their order. Higher is better."""
        check_names("rerank", unknown, LLM.rerank.__kwdefaults__ or ())
        options = {"instruction": instruction, "truncate": truncate, "cache_salt": cache_salt}
        call = self._client.prepare_pooling("rerank", query, documents, **options)
        return self._pool(call, use_tqdm).ravel()

    def update_weights(self, weights: "NewWeights") -> None:
        """Replaces tensors in place, from a folder, or a dict or pairs of names and tensors.

        Open requests end first, on the old weights, and later ones wait for the new.
        """
        self._client.update_weights(weights)

    @overload
    def transcribe(self, audio: list[Any], **options: Any) -> "list[Transcription]": ...

    @overload
    def transcribe(self, audio: Any, **options: Any) -> "Transcription": ...

    def transcribe(
        self, audio: Any, *, use_tqdm: bool = True, **options: Any
    ) -> "Transcription | list[Transcription]":
        """The text of a recording of any length, or of each in a list. See `TranscribeOptions`."""
        from echoic.inputs.audio.samples import is_samples

        single = not isinstance(audio, list | tuple) or is_samples(audio)
        results = self._transcriber(options).run_all([audio] if single else audio, use_tqdm)
        for number, result in enumerate(results):
            if result.error:
                result.error.outputs = results
                with naming_input(None if single else number):
                    raise result.error
        return results[0] if single else results

    def transcribe_async(
        self,
        audio: Any,
        *,
        on_progress: Callable[[float, float], None] | None = None,
        **options: Any,
    ) -> "TranscriptionJob":
        """Starts on one recording. `on_progress` gets the seconds done, and those in all."""
        return self._transcriber(options).start(audio, on_progress)

    def get_stats(self, timeout: float | None = None) -> list[dict[str, Any]]:
        """A dict for each step since the last call. They are ready at once, whatever `timeout`."""
        return self._client.stats.drain()

    async def get_stats_async(self, timeout: float | None = None) -> AsyncIterator[dict[str, Any]]:
        """Yields what `get_stats` returns."""
        for step in self.get_stats():
            yield step

    def get_kv_cache_events(self, timeout: float | None = None) -> list[dict[str, Any]]:
        """Those since the last call. If there are none, it waits up to `timeout` for one."""
        events = self._client.events
        return events.drain(timeout or 0) if events else []

    async def get_kv_cache_events_async(
        self, timeout: float | None = None
    ) -> AsyncIterator[dict[str, Any]]:
        """Yields what `get_kv_cache_events` returns."""
        import asyncio

        for event in await asyncio.to_thread(self.get_kv_cache_events, timeout):
            yield event

    def get_kv_cache_capacity(self) -> dict[str, int]:
        """The pool's size, in pages and in tokens."""
        layout, pages = self._info.layout, self._info.page_count
        states = layout.running_state_pages(self.args.kv_cache_config.enable_block_reuse)
        return {
            "maxNumBlocks": pages,
            "tokensPerBlock": layout.block,
            "maxNumTokens": (pages - states) // layout.pages_per_position_block * layout.block,
        }

    def reset_prefix_cache(self) -> None:
        """Forgets all blocks in memory but those that running requests hold."""
        self._client.clear_cache()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model as it is packed, to a new or empty folder. Requests go on meanwhile.

        `LLM(folder)` then maps it, and has the same fingerprint and bits on any CPU.
        """
        if not isinstance(folder, os.PathLike):
            check_type("folder", folder, str, "a path")
        self._client.save(Path(folder).expanduser())

    def shutdown(self) -> None:
        """Cancels unfinished requests, and frees the weights and the cache."""
        self._client.shutdown()

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise missing_attribute(self, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _pool(self, call: "PoolingCall", use_tqdm: bool) -> Floats:
        self._client.submit(call.requests)
        wait_for_all([own.output for own in call.requests], use_tqdm and len(call.requests) > 1)
        return call.result()

    def _load(self, wanted: Any, loaded: dict[LoRARequest, Adapter]) -> Adapter | None:
        if wanted is None:
            return None
        if check_type("lora_request", wanted, LoRARequest, "a LoRARequest") not in loaded:
            loaded[wanted] = self._client.load_adapter(wanted)
        return loaded[wanted]

    def _submit(self, wanted: Adapters, *request: Any, **options: Any) -> list[RequestOutput]:
        load = partial(self._load, loaded={})
        adapters = list(map(load, wanted)) if isinstance(wanted, list | tuple) else load(wanted)
        requests = self._client.prepare(*request, **options, adapters=adapters)
        self._client.submit(requests)
        return [request.output for request in requests]

    def _template(self, **options: Any) -> "tuple[ChatTemplate, ChatOptions]":
        from echoic.chat.templates import ChatOptions, find_template

        self._info.check_task("generate")
        checked = ChatOptions(**options)
        return find_template(self.tokenizer, checked, self.args.reply_format), checked

    def _transcriber(self, options: dict[str, Any]) -> "Transcriber":
        from echoic.speech.listener import Listener
        from echoic.speech.options import TranscribeOptions
        from echoic.speech.transcriber import Transcriber

        checked = TranscribeOptions.coerce("transcribe", options)
        with self._lock:
            self._listener = self._listener or Listener(self._client)
        return Transcriber(self._listener, checked)


def client_of(llm: LLM) -> EngineClient:
    """For echoic's own server and tools. It is no part of the public API."""
    return llm._client


_REQUEST_OPTIONS = {"sampling_params", "cache_salt", "kv_cache_retention_config", "lora_request"}
_CHAT_OPTIONS = set(LLM.chat.__kwdefaults__ or ())
