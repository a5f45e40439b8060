"""`echoic serve`."""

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

if TYPE_CHECKING:
    from echoic.cluster.settings import ClusterSettings
    from echoic.serve.models import ModelPlan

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
@click.argument("models", nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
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
@click.option("--max-body-size", type=_POSITIVE, default=64 << 20, show_default=True, help="Bytes.")
@click.option("--max-images", type=click.IntRange(min=0), default=16, show_default=True)
@click.option("--max-audio-seconds", type=click.FloatRange(0), default=7200, show_default=True)
@click.option(
    "--max-queue-size",
    type=_POSITIVE,
    default=512,
    show_default=True,
    help="Open requests, running or waiting. More get 429.",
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
    default=120,
    show_default=True,
    help="Seconds that open requests get after SIGTERM.",
)
@click.option("--log-requests", is_flag=True, help="Log JSON bodies, prompts included.")
def serve(
    models: list[str],
    layers: EngineSettings,
    aliases: list[str],
    adapters: list[LoRARequest],
    chat_template: Path | None,
    cluster: "ClusterSettings | None",
    **server: Any,
) -> None:
    """Serve MODELS with OpenAI's and Anthropic's APIs, and a page at /."""
    if server["api_key"] is not None and not server["api_key"].strip():
        raise click.UsageError("the API key is empty")
    server["api_key"] = server["api_key"] and server["api_key"].strip()

    from echoic.serve.run import serve as run
    from echoic.serve.settings import ServerSettings

    # The flag may be followed by several, as other servers have it.
    more = [own for own in models if adapters and "=" in own and not Path(own).exists()]
    adapters += [lora_request(*own.split("=", 1)) for own in more]
    models = [own for own in models if own not in more]
    names = _assign_names(models, aliases)
    plans, budget = _plan(models, layers, names, chat_template)
    plans = [replace(plan, adapters=adapters) for plan in plans]
    if cluster:
        from echoic.cluster.serving import serve_on_ray

        serve_on_ray(plans, budget, ServerSettings(**server), cluster)
    else:
        run(plans, budget, ServerSettings(**server))


def _assign_names(models: list[str], aliases: list[str]) -> list[list[str]]:
    names: list[list[str]] = [[] for _ in models]
    bare = [alias for alias in aliases if "=" not in alias]
    if len(models) > 1 and len(bare) not in (0, len(models)):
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


def _plan(
    models: list[str], layers: EngineSettings, names: list[list[str]], template: Path | None
) -> "tuple[list[ModelPlan], float | None]":
    """Each model's settings, and the memory budget for all."""
    from echoic.serve.models import ModelPlan

    sections = layers.saved.pop("models", None) or {}
    if not isinstance(sections, dict) or not all(isinstance(s, dict) for s in sections.values()):
        raise ConfigError("in --config, models must map each MODEL to its settings")
    if strays := [name for name in sections if name not in models]:
        raise ConfigError(f"--config has settings for {strays[0]}, which is not served")
    shared = merge_settings(layers.saved, layers.flags).get("kv_cache_config")
    budget = KvCacheConfig.coerce("kv_cache_config", shared).memory_fraction
    for layer in layers:
        for key in MEMORY_FRACTION_NAMES:
            (layer.get("kv_cache_config") or {}).pop(key, None)
    plans = []
    for model, own_names in zip(models, names, strict=True):
        settings = speculating(merge_settings(layers.saved, sections.get(model, {}), layers.flags))
        saved_names = settings.pop("served_model_name", None) or model
        saved_names = saved_names if isinstance(saved_names, list) else [saved_names]
        saved_template = settings.pop("chat_template", None)
        source = template or (saved_template and Path(str(saved_template)))
        text = read_text(source) if source else None
        plans.append(ModelPlan(model, own_names or list(map(str, saved_names)), settings, text))
    return plans, budget
