"""Embeddings, reranking and adapters behind the server and the commands."""

import gzip
import json

import numpy as np
import pyarrow.parquet
import pytest

from echoic import LLM

from support.adapters import save_adapter
from support.commands import echoic
from support.embedders import TEXTS, add_modules, save_encoder
from support.models import random_model
from support.server import HELLO, assert_conforms, command_server


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    add_modules(save_encoder(root / "embedder"), prompts={"query": "Find: "})
    save_encoder(root / "reranker", labels=1)
    for seed, name in enumerate("ab"):
        save_adapter(random_model(), root / name, seed)
    return root


@pytest.fixture(scope="module")
def embedder(root):
    with LLM(root / "embedder") as llm:
        yield llm


@pytest.fixture(scope="module")
def server(root, tiny):
    names = [f"--served-model-name={name}" for name in ("embedder", "reranker", "tiny")]
    adapters = "--lora-modules", f"a={root / 'a'}", f"b={root / 'b'}"
    with command_server(root / "embedder", root / "reranker", tiny, *names, *adapters) as server:
        yield server


def test_embeddings(server, embedder):
    for format in {}, {"encoding_format": "float"}:
        reply = server.openai.embeddings.create(model="embedder", input=TEXTS, **format)
        found = np.array([own.embedding for own in reply.data], np.float32)
        assert np.array_equal(found, embedder.embed(TEXTS))
    options = {"dimensions": 5, "prompt_name": "query", "truncate": True}
    for salt, cached in ("a", 0), ("b", 0), ("a", 290):
        reply = server.post("embeddings", input="x" * 999, cache_salt=salt, **options)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        assert reply["data"][0]["embedding"] == embedder.embed("x" * 999, **options)[0].tolist()
    assert server.metric("cached_tokens_total", model="embedder") > 290
    assert server.post("embeddings", 400, input="x" * 999)["code"] == "context_length_exceeded"
    for bad in [], ["a"] * 2049, [1, "a"]:
        assert "input" in server.post("embeddings", 400, input=bad)["message"]
    assert_conforms(server.post("embeddings", input=[[1, 2], [3]]), "CreateEmbeddingResponse")


def test_reranking(server, root, make_llm):
    scores, documents = (
        make_llm(root / "reranker").rerank("Q", TEXTS),
        [*TEXTS[:-1], {"text": TEXTS[-1]}],
    )
    reply = server.post("rerank", query="Q", documents=documents, top_n=4, return_documents=True)
    assert reply["results"] == [
        {"index": n, "relevance_score": float(scores[n]), "document": {"text": TEXTS[n]}}
        for n in np.argsort(-scores)[:4]
    ]


def test_a_model_that_cannot_names_those_that_can(server):
    error = server.post("chat/completions", 400, model="embedder", messages=HELLO)
    assert error["message"] == "embedder cannot generate; these can generate: tiny, a, b"
    assert "embed: embedder" in server.post("embeddings", 400, model="a", input="a")["message"]
    assert server.post("chat/completions", messages=HELLO, max_tokens=1)["model"] == "tiny"


def test_each_adapter_is_a_model(server, root, tiny):
    asked = {"prompt": "Hello", "max_tokens": 9, "temperature": 0}
    replies = [server.post("completions", model=name, **asked) for name in ("tiny", "a", "b")]
    assert len({reply["system_fingerprint"] for reply in replies}) == 3
    assert len({reply["choices"][0]["text"] for reply in replies}) == 3
    flags = "--raw", "--max-tokens", 9, "--lora", root / "b", "--input", "-"
    row = json.loads(echoic("generate", tiny, *flags, input='"Hello"').stdout)
    assert row["text"] == replies[2]["choices"][0]["text"]
    assert server.openai.models.retrieve("a").parent == "tiny"
    server.post("completions", 404, model=str(root / "a"), **asked)
    server.post("completions", 400, lora_request={"lora_path": str(root / "a")}, **asked)
    failed = echoic(
        "serve", root / "embedder", "--lora-modules", f"a={root / 'a'}", "--port", 0, status=1
    )
    assert "no model here generates text" in failed.stderr


def test_the_command_reads_tables_and_plain_files(root, embedder, tmp_path):
    rows = [{"id": 1, "text": "One"}, "Two", {"text": "x" * 999}, {"body": "a"}]
    (tmp_path / "a.jsonl.gz").write_bytes(
        gzip.compress("\r\n".join(map(json.dumps, rows)).encode())
    )
    (tmp_path / "b.txt").write_text("Three\nand more\n", "utf-16", newline="\r\n")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["Four"]}), tmp_path / "c.parquet")
    files, output = sorted(tmp_path.iterdir()), tmp_path / "out.parquet"
    echoic("embed", root / "embedder", *files, "--output", output, status=1)
    table = pyarrow.parquet.read_table(output)
    assert table["embedding"].type.value_type == pyarrow.float32()
    expected = embedder.embed(["One", "Two", "Three\nand more", "Four"]).tolist()
    assert table["embedding"].to_pylist() == [*expected[:2], None, None, *expected[2:]]
    assert "1001 tokens" in table["error"][2].as_py()
    assert "--column" in table["error"][3].as_py()
    printed = echoic("embed", root / "embedder", "--lines", input="One\n\nTwo\n").stdout
    assert [json.loads(line)["embedding"] for line in printed.splitlines()] == expected[:2]


def test_the_command_resumes(root, embedder, tmp_path, monkeypatch):
    from echoic.batch import embedding
    from echoic.cli.app import app

    texts, output = [f"Text {n}" for n in range(300)], tmp_path / "out.jsonl"
    (tmp_path / "in").write_text("\n".join(texts))
    arguments = [
        "embed",
        *map(str, [root / "embedder", tmp_path / "in", "--lines", "--output", output]),
    ]
    prepare = embedding.Embedder._prepare
    monkeypatch.setattr(
        embedding.Embedder,
        "_prepare",
        lambda own, f: 1 / ("200" not in f["prompt"]) and prepare(own, f),
    )
    with pytest.raises(ZeroDivisionError):
        app.main(arguments, standalone_mode=False)
    assert "resuming: 128 of 300" in echoic(*arguments).stderr
    found = [json.loads(line)["embedding"] for line in output.read_text().splitlines()]
    assert found == embedder.embed(texts).tolist()
