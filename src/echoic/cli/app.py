"""The command group, and how its failures reach the user."""

import io
import os
import sys
import warnings
from typing import NoReturn

import click

from echoic import __version__
from echoic.cli.commands.bench import bench
from echoic.cli.commands.cache import cache
from echoic.cli.commands.chat import chat
from echoic.cli.commands.embed import embed
from echoic.cli.commands.evaluate import evaluate
from echoic.cli.commands.generate import generate
from echoic.cli.commands.models import models
from echoic.cli.commands.save import save
from echoic.cli.commands.serve import serve
from echoic.cli.commands.transcribe import transcribe
from echoic.cli.commands.verify import verify
from echoic.cli.foreign_flags import Group
from echoic.errors import EchoicError

INTERRUPTED = 130


@click.group(
    cls=Group,
    commands=[
        generate,
        chat,
        embed,
        transcribe,
        serve,
        verify,
        bench,
        evaluate,
        models,
        save,
        cache,
    ],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
        "max_content_width": 100,
    },
)
@click.version_option(__version__, prog_name="echoic")
def app() -> None:
    """An inference engine whose KV cache reuse is always on and never changes a bit."""


def main() -> NoReturn:
    if sys.stdin is None:  # It was closed.
        sys.stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO()))
    # The kernels have their own threads, and numpy's would only spin beside them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status = app.main(prog_name="echoic", standalone_mode=False) or 0
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except click.ClickException as error:
        status = _fail(error.format_message(), error.exit_code)
    except BrokenPipeError:
        os._exit(1)
    except (EchoicError, OSError) as error:
        status = _fail(str(error))
    except MemoryError:
        status = _fail("out of memory")
    except (click.Abort, KeyboardInterrupt):
        sys.stdout.flush()
        os._exit(INTERRUPTED)  # Waits for no download or other thread.
    sys.exit(status)


def _fail(message: str, status: int = 1) -> int:
    click.echo(f"error: {' '.join(message.split())}", err=True)
    return status
