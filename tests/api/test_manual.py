"""The manual's links, commands and Python examples, as they stand on its pages."""

import re
import shlex
from pathlib import Path

import click
import pydantic
import pytest

import echoic
from echoic.cli.app import app

from support.data import SMOL, downloaded

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")]
# Ray's stage and the tests of stored identities run these.
RUN_ELSEWHERE = {"cluster", "stored-formats"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings}


def test_every_link_leads_somewhere():
    links = [
        (page, *found)
        for page in PAGES
        for found in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text())
    ]
    assert len(links) > 100
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), (page.name, path)
        assert not anchor or anchor in anchors(target), (page.name, path, anchor)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [own.name for own in ROOT.glob("docs/*.md") if f"docs/{own.name}" not in readme] == []


def test_every_command_has_the_flags_that_it_is_shown_with():
    scripts = "".join(own for page in PAGES for own in blocks(page, "sh"))
    lines = re.findall(r"^echoic (.*)", scripts, re.M)
    assert len(lines) > 30
    for line in lines:
        command, words = app, shlex.split(line.split(" < ")[0], comments=True)
        while isinstance(command, click.Group):
            _, command, words = command.resolve_command(click.Context(command), words)
        _, left_over, _ = command.make_parser(click.Context(command)).parse_args(words)
        assert not left_over, line


class Person(pydantic.BaseModel):
    name: str


@pytest.fixture
def reader(tmp_path, monkeypatch, make_llm):
    """The files and the names that the examples take for granted."""
    import transformers

    from support.adapters import save_adapter
    from support.models import save_tokenizer
    from support.prediction_head import save_with_head
    from support.speech import babble, encoded
    from support.vision import picture

    monkeypatch.chdir(tmp_path)
    picture().save("cat.jpg")
    for container, codec in ("mp3", "libmp3lame"), ("flac", "flac"):
        Path(f"talk.{container}").write_bytes(encoded(babble(3), 16_000, container, codec))
    model = transformers.AutoModelForCausalLM.from_pretrained(downloaded())
    model.save_pretrained("checkpoints/step-100")
    save_adapter(model, Path("path/to/adapter"))
    save_with_head("qwen3_5", Path("qwen"))
    save_tokenizer(Path("qwen"))
    tool = {"name": "now", "parameters": {"type": "object", "properties": {}}}
    return {name: getattr(echoic, name) for name in echoic.__all__} | {
        "LLM": make_llm,
        "Path": Path,
        "Person": Person,
        "llm": make_llm(SMOL),
        "model": SMOL,
        "small": SMOL,
        "large": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "qwen": "qwen",
        "trained": model,
        "messages": [{"role": "user", "content": "What time is it?"}],
        "prompts": ["One", "Two", "Three"],
        "params": echoic.SamplingParams(),
        "tools": [{"type": "function", "function": tool}],
        "other": save_adapter(model, Path("other"), 2)[0],
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the chat template has no switch")
@pytest.mark.parametrize(
    "page",
    [own for own in sorted(PAGES) if blocks(own, "python") and own.stem not in RUN_ELSEWHERE],
    ids=lambda page: page.stem,
)
def test_the_examples_run(page, reader):
    from support.server import command_server

    for code in blocks(page, "python"):
        if "127.0.0.1:8000" not in code:
            exec(code, reader)
            continue
        with command_server(reader["large"]) as server:
            exec(code.replace("http://127.0.0.1:8000", server.url), reader)
