"""`echoic models`."""

import json
import sys

import click

from echoic.cli.display import print_table, print_text


@click.group()
def models() -> None:
    """Look after the models in the Hugging Face Hub's cache."""


@models.command("list")
@click.option("--json", "as_json", is_flag=True)
def list_(as_json: bool) -> None:
    """Show each cached model, and whether it can run here. Uses no network."""
    from echoic.loading.hub_cache import cached_models
    from echoic.loading.repository import cache_folder
    from echoic.measure.cached_models import assess
    from echoic.settings.machine import gigabytes

    found = [assess(own) for own in cached_models()]
    if as_json:
        print(json.dumps([own._asdict() for own in found]))
    elif not found:
        print(f"{cache_folder()} holds no model")
    else:
        rows = [("model", "size", "weights", "runs", "fits")]
        words = {True: "yes", False: "no", None: "-"}
        rows += [
            (own.model, gigabytes(own.bytes), own.weights or "-", words[own.runs], words[own.fits])
            for own in found
        ]
        print_table(rows, "<><<<")
        print_text("".join(f"\n{own.model}: {own.problem}\n" for own in found if own.problem))


@models.command()
@click.argument("model")
@click.option("--revision", help="Branch, tag or commit.")
@click.option(
    "--quantization",
    type=click.Choice(["int8", "int4"]),
    help="How it will be run, for the check that it fits in memory.",
)
def pull(model: str, revision: str | None, quantization: str | None) -> None:
    """Download what MODEL needs to run, and no more. For GGUF, MODEL is like owner/repo:Q4_K_M."""
    from echoic.measure.cached_models import pull_model

    pull_model(model, revision, quantization)
    print(f"{model} is ready")


@models.command()
@click.argument("model")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def rm(model: str, yes: bool) -> None:
    """Remove MODEL from the cache: all of owner/repo, or only owner/repo:TAG."""
    from echoic.loading.hub_cache import plan_removal
    from echoic.settings.machine import gigabytes

    removal = plan_removal(model)
    size = gigabytes(removal.expected_freed_size)
    if not yes:
        click.echo(
            f"Remove {model}, and free {size}? Other programs may use it. [y/N] ",
            nl=False,
            err=True,
        )
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise click.ClickException("nothing was removed; answer y, or pass --yes")
    removal.execute()
    print(f"removed {model}, and freed {size}")
