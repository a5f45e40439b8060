"""The server's process: its socket, its logs and its end."""

import gc
import ipaddress
import logging
import signal
import socket
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from echoic.errors import ConfigError
from echoic.serve.app import make_app
from echoic.serve.connections import ImpatientProtocol
from echoic.serve.errors import log_once, logger
from echoic.serve.models import Models
from echoic.serve.settings import ServerSettings

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep a connection, so that they close it first.


def serve(loading: AbstractContextManager[Models], settings: ServerSettings) -> None:
    with listening(settings) as run, loading as models:
        run(make_app(models, settings), [name for card in models.cards() for name in card.names])


@contextmanager
def listening(settings: ServerSettings) -> Iterator[Callable[[ASGIApp, Sequence[str]], None]]:
    """Takes the port at once, and yields a function that serves on it until a signal comes."""
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    with _bind(settings) as listener:
        yield partial(_run, listener, settings)


def quieten_warnings() -> None:
    """Python would remember each warning that a request can cause."""
    warnings.simplefilter("always", UserWarning)
    warnings.showwarning = lambda message, *_, **__: log_once(f"warning: {message}")


def _run(
    listener: socket.socket, settings: ServerSettings, app: ASGIApp, names: Sequence[str]
) -> None:
    host, port = listener.getsockname()[:2]
    if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
        logger.warning(
            "warning: anyone who can reach %s may use this server; set --api-key or ECHOIC_API_KEY",
            host,
        )
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        http=ImpatientProtocol,
        ws="none",
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.drain_timeout,  # type: ignore[arg-type]
    )
    quieten_warnings()
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has drained, which would look like a failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    gc.freeze()  # A full collection of all that was imported would pause every stream.
    listener.listen(_BACKLOG)
    listed = ", ".join(names) or "no model yet"
    logger.info("serving %s at http://%s:%d", listed, f"[{host}]" if ":" in host else host, port)
    server.run([listener])


def _bind(settings: ServerSettings) -> socket.socket:
    """Before the models load, so that a port in use is found at once."""
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {settings.host}:{settings.port}: {error}") from None
    return listener
