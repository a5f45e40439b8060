"""A batch job's rows: as people save them, and with the server's fields."""

import json

import pandas
import pytest

from echoic import ConfigError, SamplingParams
from echoic.batch import rows as row_fields
from echoic.batch.files import read_table
from echoic.batch.jobs import Submitter

from support.commands import echoic
from support.server import HELLO, thread_server

ROWS = [
    {"prompt": 'Say "hi", please;\nné', "max_tokens": 3, "ignore_eos": True},
    {"prompt": "42", "seed": 5, "temperature": 0.5, "stop": ["x", "y"]},
    {"messages": HELLO},
    {"prompt_token_ids": [1, 2], "ignore_eos": False},
]
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {}}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "boolean"}}}
WRITERS = {
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "nan.jsonl": lambda frame, path: path.write_text(
        "\n".join(map(json.dumps, frame.to_dict("records")))
    ),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "index.csv": lambda frame, path: frame.to_csv(path),
    "a.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "quoted.txt": lambda frame, path: frame.to_csv(path, index=False, quoting=1),
    "excel.csv": lambda frame, path: path.write_text(
        "sep=;\r\n"
        + frame.rename(columns=str.title)
        .to_csv(sep=";", index=False, lineterminator="\r\n")
        .replace("True", "TRUE")
        + ";;;\r\n",
        "utf-8-sig",
    ),
    "unicode.txt": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
}


def run(llm, rows, **settings):
    outcomes = dict(Submitter(llm, SamplingParams(max_tokens=5), **settings).run(enumerate(rows)))
    return [outcomes[place] for place in range(len(rows))]


def read(path):
    return [fields for _, fields in read_table(path, row_fields.columns())]


@pytest.mark.parametrize("name", WRITERS)
def test_tables_give_the_clean_files_results(llm, tmp_path, name):
    WRITERS[name](pandas.DataFrame(ROWS), tmp_path / name)
    found, expected = (run(llm, rows) for rows in (read(tmp_path / name), ROWS))
    assert [own["token_ids"] for own in found] == [own["token_ids"] for own in expected]
    assert [len(own["token_ids"]) for own in found] == [3, 5, 5, 5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"My prompts\nprompt\na\n", "needs a column named prompt"),
        (b'prompt\n"a\nb\n', "line 2: the quotes"),
        (b"prompt,Prompt\na,b\n", "two columns"),
        (b"prompt\n", "no rows"),
        (b'[\n{"prompt": "a"}]', "a JSON list"),
        (b"PK\3\4", "Excel workbook"),
    ],
)
def test_a_bad_table_is_named(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        ('Max Tokens, Prompt\n3, "a, b"', {"max_tokens": 3, "prompt": "a, b"}),
        ("top-p;prompt\n0,5; a", {"top_p": 0.5, "prompt": " a"}),
        ("seed;prompt\n1.000;a", {"seed": "1.000", "prompt": "a"}),
    ],
)
def test_a_csv_as_people_type_it(tmp_path, content, fields):
    (tmp_path / "a.csv").write_text(content)
    assert read(tmp_path / "a.csv") == [fields]


def test_a_bad_csv_row_fails_alone(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'"prompt"\n"a, b"\nc, d\n\xe9\n')
    first, second, third = read(tmp_path / "a.csv")
    assert first == {"prompt": "a, b"}
    assert "2 cells under 1 headings" in second
    assert "CSV UTF-8" in third


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": SCHEMA},
        {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"},
        {"max_completion_tokens": 2},
        {"n_predict": 2, "max_tokens": 2},
        {"grammar": 'root ::= "yes" | "no"'},
        {"top_k": -1, "stop": "", "temperature": 1, "seed": 1},
        {"add_generation_prompt": False},
        {"logprobs": True, "top_logprobs": 2},
    ],
)
def test_a_field_means_what_it_means_to_the_server(tiny, fields):
    row = {"messages": HELLO, "max_tokens": 90, "temperature": 0} | fields
    with thread_server(tiny) as server:
        choice = server.post("chat/completions", return_token_ids=True, **row)["choices"][0]
        (found,) = run(server.llm, [row])
    assert found["token_ids"] == choice["token_ids"]
    calls = [own["function"] for own in choice["message"].get("tool_calls", ())]
    assert [own["function"] for own in found.get("tool_calls", ())] == calls
    assert bool(calls) == ("tools" in fields)
    assert "logprobs" not in fields or len(found["logprobs"][0]) == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 3.5},
        {"seed": 2.0**60},
        {"allowed_token_ids": [1]},
        {"functions": [TOOL]},
        {"stream": True},
        {"top_logprobs": 2},
        {"response_format": "json"},
    ],
)
def test_what_cannot_be_honoured_fails_its_row_by_name(llm, fields):
    for raw in False, True:
        bad, good = run(llm, [{"prompt": "a"} | fields, {"prompt": "a", "text": "data"}], raw=raw)
        assert next(iter(fields)) in bad["error"]
        assert "error" not in good


def test_openais_batch_format(tiny, tmp_path):
    bodies = [
        ("/v1/chat/completions", {"messages": HELLO, "seed": 1}),
        ("/v1/completions", {"prompt": "a", "seed": 2, "max_tokens": 2.0}),
        ("/v1/chat/completions", {"messages": HELLO, "top_p": 2}),
        ("/v1/files", {}),
    ]
    rows = [
        {"custom_id": f"r{n}", "method": "POST", "url": url, "body": body | {"model": "gpt-4o"}}
        for n, (url, body) in enumerate(bodies)
    ]
    text = "\n".join(map(json.dumps, rows))
    done = echoic("generate", tiny, "--input", "-", "--max-tokens", 7, input=text, status=1)
    assert done.stderr.count("'gpt-4o' run on") == 1
    found = [json.loads(line) for line in done.stdout.split("\n")[:-1]]
    assert [own["custom_id"] for own in found] == ["r0", "r1", "r2", "r3"]
    with thread_server(tiny) as server:
        for own, (url, body), limit in zip(found, bodies, (7, 2), strict=False):
            expected = server.post(url, **body | {"max_tokens": limit})
            assert own["response"]["body"]["choices"] == expected["choices"]
            assert (own["response"]["status_code"], own["error"]) == (200, None)
    assert found[2]["response"]["status_code"] == 400
    assert "top_p" in found[2]["error"]["message"]
    assert "url must be" in found[3]["error"]["message"]


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/completions", {"prompt": "a", "n_predict": 2, "regex": "x+"}),
        ("/v1/chat/completions", {"messages": HELLO, "response_format": SCHEMA}),
        ("/v1/responses", {"input": "a", "text": {"format": {"type": "json_object"}}}),
        ("/v1/completions", {"prompt": "a", "stop_sequences": ["x"]}),
    ],
)
def test_a_body_wins_over_a_flag_under_any_spelling(llm, url, body):
    flags = {"max_tokens": 7, "stop": ["y"], "guided_decoding": {"regex": "zzz"}}
    (found,) = run(llm, [{"custom_id": "a", "url": url, "body": body}], flags=flags)
    assert found["error"] is None
    assert ("zz" in json.dumps(found)) == ("stop_sequences" in body)


def test_a_row_without_its_body_fails_in_openais_format(tiny):
    row = json.dumps({"custom_id": "a", "url": "/v1/completions"})
    found = json.loads(echoic("generate", tiny, "--input", "-", input=row, status=1).stdout)
    assert (found["custom_id"], found["error"]["message"]) == ("a", "body must be an object")


def test_a_column_with_nan_keeps_its_name(tiny):
    row = '{"prompt": "a", "max_tokens": 1, "weight": NaN}'
    assert "weight" in json.loads(echoic("generate", tiny, "--input", "-", input=row).stdout)


def test_an_interrupted_job_leaves_its_open_rows_quietly(llm, caplog):
    bodies = [{"prompt": "a", "max_tokens": count, "ignore_eos": True} for count in (400, 1)]
    rows = [{"url": "/v1/completions", "body": body} for body in bodies]
    outcomes = Submitter(llm, SamplingParams()).run(enumerate(rows))
    assert next(outcomes)[0] == 1
    outcomes.close()
    assert caplog.text == ""
