"""The pictures that a request names. A string from a client never becomes a path."""

import asyncio
from collections.abc import Sequence

import httpx2

from echoic.inputs.locations import read_bytes
from echoic.serve.errors import ApiError
from echoic.serve.settings import MAX_MEDIA_BYTES, MAX_REDIRECTS, MEDIA_SECONDS


async def fetch_media(url: str, name: str, allowed: Sequence[str]) -> bytes:
    if url.startswith("data:"):
        return await asyncio.to_thread(read_bytes, url, name)
    if not allowed:
        raise ApiError(
            f"{name} must be a data: URL; this server reads no files, and downloads only from "
            "the domains in --allowed-media-domains",
            name,
        )
    try:
        async with asyncio.timeout(MEDIA_SECONDS):
            return await _download(httpx2.URL(url), name, allowed)
    except TimeoutError:
        raise ApiError(f"{name} took over {MEDIA_SECONDS:g} s to download", name) from None
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, OverflowError) as error:
        raise ApiError(f"cannot download {name}: {type(error).__name__}", name) from None


async def _download(url: httpx2.URL, name: str, allowed: Sequence[str]) -> bytes:
    # A redirect may not reach another service of an allowed host, unless that is listed.
    ports = (None, url.port)
    _check_address(url, name, allowed, ports)
    async with httpx2.AsyncClient(trust_env=False, timeout=None) as client:
        for _ in range(MAX_REDIRECTS + 1):
            async with client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as reply:
                if not reply.has_redirect_location:
                    return await _read(reply, name)
                url = url.join(reply.headers["location"])
            _check_address(url, name, allowed, ports)
    raise ApiError(f"{name} redirects more than {MAX_REDIRECTS} times", name)


def _check_address(
    url: httpx2.URL, name: str, allowed: Sequence[str], ports: Sequence[int | None]
) -> None:
    if url.scheme not in ("http", "https") or not 0 <= (url.port or 0) < 65536:
        raise ApiError(f"{name} must be a data:, http: or https: URL", name)
    host = url.raw_host.decode()
    port = url.port or (443 if url.scheme == "https" else 80)
    for entry in allowed:
        pattern, _, listed_port = entry.lower().partition(":")
        fits = host == pattern or (pattern.startswith("*.") and host.endswith(pattern[1:]))
        if fits and (listed_port == str(port) if listed_port else url.port in ports):
            return
    raise ApiError(f"{name} leads to {host}:{port}, which is not in --allowed-media-domains", name)


async def _read(reply: httpx2.Response, name: str) -> bytes:
    if reply.status_code != 200:
        raise ApiError(f"cannot download {name}: the status is {reply.status_code}", name)
    data = bytearray()
    async for piece in reply.aiter_raw():
        data += piece
        if len(data) > MAX_MEDIA_BYTES:
            raise ApiError(f"{name} is past the limit of {MAX_MEDIA_BYTES:,} bytes", name)
    return bytes(data)
