"""`echoic serve`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from echoic.cli.options import (
    SIZE,
    EngineSettings,
    layered_engine_options,
    lora_request,
    merge_settings,
    speculating,
)
from echoic.cli.replicas import cluster_options
from echoic.config import MEMORY_FRACTION_NAMES, KvCacheConfig
from echoic.errors import ConfigError
from echoic.inputs.text_files import read_text
from echoic.lora import LoRARequest
from echoic.serve.settings import ServerSettings

if TYPE_CHECKING:
    from echoic.cluster.settings import ClusterSettings
    from echoic.serve.models import ModelPlan, Models

_MODELS_SHARE = 0.85
_POSITIVE = click.IntRange(min=1)


def _split(context: click.Context, option: click.Parameter, given: list[str]) -> list[str]:
    return [item for part in given for item in part.replace(",", " ").split()]


def _check_domains(context: click.Context, option: click.Parameter, given: list[str]) -> list[str]:
    domains = _split(context, option, given)
    if bad := [d for d in domains if "/" in d or "*" in d.removeprefix("*.") or d.count(":") > 1]:
        raise click.BadParameter(f"{bad[0]} is not like a.org, *.a.org or a.org:8080")
    return domains


def _read_adapters(
    context: click.Context, option: click.Parameter, given: list[str]
) -> list[LoRARequest]:
    pairs = [own.partition("=")[::2] for own in given]
    if not all(name and path for name, path in pairs):
        raise click.BadParameter("each must be like NAME=PATH")
    return [lora_request(name, path) for name, path in pairs]


@click.command()
@layered_engine_options
@cluster_options
@click.argument("models", nargs=-1)
@click.option(
    "--on-demand",
    is_flag=True,
    help="Offer MODELS and all that are downloaded, and load each at its first request.",
)
@click.option(
    "--model-memory",
    type=SIZE,
    help="With --on-demand: for weights and KV pools.  [default: 85% of the memory]",
)
@click.option("--host", default=ServerSettings.host, show_default=True)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=ServerSettings.port, show_default=True
)
@click.option(
    "--served-model-name",
    "aliases",
    multiple=True,
    help="A name in place of MODEL: one for each in order, or NAME=MODEL. May be repeated.",
)
@click.option(
    "--lora-modules",
    "adapters",
    multiple=True,
    metavar="NAME=PATH",
    callback=_read_adapters,
    help="Serve a LoRA adapter as a model of this name. May be repeated.",
)
@click.option("--chat-template", type=click.Path(path_type=Path), help="A Jinja file.")
@click.option("--api-key", envvar="ECHOIC_API_KEY", show_envvar=True, help="Demand this key.")
@click.option(
    "--allowed-origins", multiple=True, callback=_split, help="Let these sites' pages call (CORS)."
)
@click.option(
    "--allowed-media-domains",
    multiple=True,
    callback=_check_domains,
    help="Download pictures from these hosts.",
)
@click.option(
    "--max-body-size",
    type=_POSITIVE,
    default=ServerSettings.max_body_size,
    show_default=True,
    help="Bytes.",
)
@click.option(
    "--max-images", type=click.IntRange(min=0), default=ServerSettings.max_images, show_default=True
)
@click.option(
    "--max-audio-seconds",
    type=click.FloatRange(0),
    default=ServerSettings.max_audio_seconds,
    show_default=True,
)
@click.option(
    "--max-queue-size",
    type=_POSITIVE,
    default=ServerSettings.max_queue_size,
    show_default=True,
    help="Open requests, running or waiting. More get 429.",
)
@click.option(
    "--max-request-logprobs",
    type=_POSITIVE,
    default=ServerSettings.max_request_logprobs,
    show_default=True,
    help="Sequences times tokens times logprobs, in one request.",
)
@click.option(
    "--max-grammar-seconds",
    type=click.IntRange(1, 86_400),
    default=ServerSettings.max_grammar_seconds,
    show_default=True,
    help="Processor time to compile a grammar or a schema.",
)
@click.option(
    "--response-store-size",
    type=SIZE,
    default="256MiB",
    show_default=True,
    help="Memory for the responses that previous_response_id can name. 0 stores none.",
)
@click.option(
    "--drain-timeout",
    type=click.FloatRange(0),
    default=ServerSettings.drain_timeout,
    show_default=True,
    help="Seconds that open requests get after SIGTERM.",
)
@click.option("--log-requests", is_flag=True, help="Log JSON bodies, prompts included.")
def serve(
    models: list[str],
    on_demand: bool,
    model_memory: int | None,
    layers: EngineSettings,
    aliases: list[str],
    adapters: list[LoRARequest],
    chat_template: Path | None,
    cluster: "ClusterSettings | None",
    **server: Any,
) -> None:
    """Serve MODELS with OpenAI's and Anthropic's APIs, and a page at /."""
    if not (models or on_demand):
        raise click.UsageError("name a model, or use --on-demand")
    if model_memory is not None and not on_demand:
        raise click.UsageError("--model-memory needs --on-demand")
    if on_demand and (cluster or adapters):
        raise click.UsageError("--on-demand goes with neither --replicas nor --lora-modules")
    if server["api_key"] is not None and not server["api_key"].strip():
        raise click.UsageError("the API key is empty")
    server["api_key"] = server["api_key"] and server["api_key"].strip()

    from echoic.serve.models import load_models
    from echoic.serve.run import serve as run

    # The flag may be followed by several, as other servers have it.
    more = [own for own in models if adapters and "=" in own and not Path(own).exists()]
    adapters += [lora_request(*own.split("=", 1)) for own in more]
    models = [own for own in models if own not in more]
    names = _assign_names(models, aliases)
    planner = _Planner(layers, chat_template)
    if not on_demand and (strays := [name for name in planner.sections if name not in models]):
        raise ConfigError(f"--config has settings for {strays[0]}, which is not served")
    plans = [
        replace(planner.plan(*own), adapters=adapters) for own in zip(models, names, strict=True)
    ]
    if cluster:
        from echoic.cluster.serving import serve_on_ray

        serve_on_ray(plans, planner.budget, ServerSettings(**server), cluster)
    else:
        loading = (
            _offer(plans, planner, model_memory)
            if on_demand
            else load_models(plans, planner.budget)
        )
        run(loading, ServerSettings(**server))


@contextmanager
def _offer(plans: "list[ModelPlan]", planner: "_Planner", memory: int | None) -> "Iterator[Models]":
    """The models that were named are downloaded now, since no request may start a download."""
    from echoic.measure.cached_models import pull_model
    from echoic.serve.catalogue import Catalogue
    from echoic.serve.models import check_names
    from echoic.serve.on_demand import offer_models
    from echoic.settings.machine import usable_memory

    check_names([name for plan in plans for name in plan.names])
    for plan in plans:
        if not Path(plan.source).expanduser().exists():
            pull_model(
                plan.source, plan.settings.get("revision"), plan.settings.get("quantization")
            )
    memory = int(_MODELS_SHARE * usable_memory()) if memory is None else memory
    with offer_models(Catalogue(plans, planner.plan, memory), memory, planner.budget) as models:
        yield models


def _assign_names(models: list[str], aliases: list[str]) -> list[list[str]]:
    names: list[list[str]] = [[] for _ in models]
    bare = [alias for alias in aliases if "=" not in alias]
    if len(models) != 1 and len(bare) not in (0, len(models)):
        raise click.UsageError(
            f"{len(bare)} names for {len(models)} models; use --served-model-name NAME=MODEL"
        )
    for number, alias in enumerate(bare):
        names[number % len(models)].append(alias)
    for name, _, model in (alias.partition("=") for alias in aliases if "=" in alias):
        if model not in models:
            raise click.UsageError(f"--served-model-name names {model}, which is not served")
        names[models.index(model)].append(name)
    return names


class _Planner:
    """Knows each model's settings, and the memory `budget` for all pools."""

    def __init__(self, layers: EngineSettings, template: Path | None) -> None:
        self._layers, self._template = layers, template
        self.sections = sections = layers.saved.pop("models", None) or {}
        if not isinstance(sections, dict) or not all(
            isinstance(s, dict) for s in sections.values()
        ):
            raise ConfigError("in --config, models must map each MODEL to its settings")
        shared = merge_settings(*layers).get("kv_cache_config")
        self.budget = KvCacheConfig.coerce("kv_cache_config", shared).memory_fraction
        for layer in layers:
            for key in MEMORY_FRACTION_NAMES:
                (layer.get("kv_cache_config") or {}).pop(key, None)

    def plan(self, model: str, names: Sequence[str] = ()) -> "ModelPlan":
        from echoic.serve.models import ModelPlan

        saved, flags = self._layers
        settings = speculating(merge_settings(saved, self.sections.get(model, {}), flags))
        saved_names = settings.pop("served_model_name", None) or model
        saved_names = saved_names if isinstance(saved_names, list) else [saved_names]
        saved_template = settings.pop("chat_template", None)
        source = self._template or (saved_template and Path(str(saved_template)))
        text = read_text(source) if source else None
        return ModelPlan(model, names or list(map(str, saved_names)), settings, text)
