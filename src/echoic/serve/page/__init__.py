"""The page's files, and the rendering of its Markdown."""

import asyncio
from functools import cache
from importlib.resources import files
from typing import Annotated, Any

from fastapi import FastAPI, Response
from pydantic import BaseModel, Field

from echoic.serve.streaming import json_reply

FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("page", "server", "storage", "turns")
    },
}
MAX_MARKDOWN_CHARACTERS = 100_000
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class _Markdown(BaseModel):
    text: Annotated[str, Field(max_length=MAX_MARKDOWN_CHARACTERS)]


def add_routes(app: FastAPI) -> None:
    for path, (name, kind) in FILES.items():
        _add_file(app, path, name, kind)

    @app.post("/page/markdown", include_in_schema=False)
    async def markdown(body: _Markdown) -> Response:
        return json_reply({"html": await asyncio.to_thread(render_markdown, body.text)})


def render_markdown(text: str) -> str:
    """HTML in it stays text, and a picture becomes a link, so that a reply loads nothing."""
    import nh3

    return nh3.clean(
        _parser().render(text),
        attributes={"a": {"href", "title"}, "ol": {"start"}},
        url_schemes={"http", "https", "mailto"},
        set_tag_attribute_values={"a": {"target": "_blank"}},
    )


@cache
def _parser() -> Any:
    from markdown_it import MarkdownIt

    return MarkdownIt("js-default", {"breaks": True}).disable("image")


def _add_file(app: FastAPI, path: str, name: str, kind: str) -> None:
    content = (files(__name__) / name).read_bytes()

    @app.get(path, include_in_schema=False)
    async def page() -> Response:
        return Response(content, headers=_HEADERS, media_type=kind)
