"""Structured output."""

import json
import re
import subprocess
import sys

import jsonschema
import pydantic
import pytest

from echoic import EchoicError, GuidedDecodingParams, SamplingParams

from support.data import downloaded
from support.models import EOS
from support.runs import forcing
from support.tools import DIGIT, TEXT, TREE, record

SCHEMAS = [
    TEXT,
    DIGIT,
    {"type": "boolean"},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2},
    {"enum": ["rot", "grün", "青", "🙂", None, 3]},
    {"const": {"ä": [1, 'a"b\n']}},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "pattern": "^[\u03b1-\u03c9]{2,6}$"},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [TEXT, {"type": "null"}], "items": False},
    {"type": ["string", "null"], "maxLength": 3},
    {"type": "integer", "multipleOf": 5, "minimum": 10, "maximum": 99},
    record(name=TEXT, age=DIGIT),
    record(größe=DIGIT, 名前=TEXT),
    record(a=record(b=record(c={"type": "array", "items": record(d=DIGIT), "maxItems": 2}))),
    record(x=DIGIT, y=TEXT) | {"required": ["y"]},
    {"anyOf": [record(kind={"const": "cat"}), record(kind={"const": "dog"}, tricks=DIGIT)]},
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    {"$defs": {"d": DIGIT}}
    | record(low={"$ref": "#/$defs/d"}, high={"allOf": [{"$ref": "#/$defs/d"}]}),
]


class Pet(pydantic.BaseModel):
    legs: int = pydantic.Field(ge=0, le=8)
    tame: bool


def guided(llm, **guide):
    params = SamplingParams(max_tokens=200, guided_decoding=GuidedDecodingParams(**guide))
    return llm.generate("Say", params).outputs[0].text


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_200_samples_validate(make_llm, real):
    llm = make_llm(downloaded(), quantization="int8") if real else make_llm()
    params = [
        SamplingParams(
            max_tokens=150, temperature=1, seed=1, n=10, guided_decoding={"json": schema}
        )
        for schema in SCHEMAS
    ]
    ended = 0
    for schema, output in zip(SCHEMAS, llm.generate(["In JSON: "] * 20, params), strict=True):
        for choice in output.outputs:
            if choice.finish_reason != "length":
                jsonschema.validate(json.loads(choice.text), schema)
                ended += 1
    assert ended >= 180


def test_every_kind_of_guide(llm):
    Pet.model_validate_json(guided(llm, json=Pet))
    assert guided(llm, json=json.dumps(DIGIT)).isdigit()
    assert guided(llm, json_object=True).startswith("{")
    assert re.fullmatch("é[a-c]{3}", guided(llm, regex="é[a-c]{3}"))
    assert guided(llm, grammar='root ::= "yes" | "no"') in ("yes", "no")
    assert guided(llm, grammar='start: "yes" | "no"') in ("yes", "no")
    assert llm._info.inputs._grammars._compile.cache_info().hits == 0
    guided(llm, json=Pet)
    assert llm._info.inputs._grammars._compile.cache_info().hits == 1


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"regex": "("}, "regex cannot be used"),
        ({"grammar": "root ::= missing"}, "grammar cannot be used"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": [1]}, "must be an object"),
        ({"json": {"type": "colour"}}, "colour"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": {"$ref": "other.json"}}, "cannot be used"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "(?i)unsatisfiable"),
        ({"json": {"enum": list(range(99_999))}}, "past the limit"),
        ({"json": {"items": {"enum": [1, 2**53 + 1]}}}, "9007199254740993 is past"),
        ({"json": {"const": -(2**60)}}, "1152921504606846976 is past"),
        ({"json": {"x-guidance": 1}}, "not JSON"),
        ({"json": {"format": "colour"}}, "Unknown format: colour$"),
        ({"regex": "(?=a)a"}, "look-ahead"),
        ({"grammar": "start: start"}, "no text can match it$"),
        ({"grammar": r'root ::= "\ud800"'}, "is no character"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_guide_is_refused_when_submitted(llm, guide, message):
    with pytest.raises(ValueError, match=message) as caught:
        llm.generate_async("Hi", SamplingParams(guided_decoding=guide))
    assert isinstance(caught.value, EchoicError)


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        (r'"\u00e9e\u0416\U0001F600"', "éeЖ😀"),
        (r"[\u00e0-\u00ff] [^\u0000-\u001F] [\U0001F600]", "éa😀"),
        (r'"\\u00e9" "\[.\]" [a\-z]', r"\u00e9[.]-"),
        ('"\t#" . . # "a comment\nother ::= "."', "\t#\n😀"),
        ("[a&&b] [~~a]", "&~"),
        ('start "start"\nstart ::= "a"', "astart"),
    ],
)
def test_gbnf_means_what_it_does_to_llama_cpp(llm, rule, text):
    params = forcing([*llm.tokenizer.encode(text, False), EOS])
    guide = {"grammar": f"root ::= {rule}"}
    assert llm.generate("Say", params.replace(guided_decoding=guide)).outputs[0].text == text


def test_a_schema_may_set_the_options_that_an_error_recommends(llm):
    schema = {"oneOf": [DIGIT, DIGIT | {"minimum": 5}]}
    with pytest.raises(ValueError, match="coerce_one_of"):
        guided(llm, json=schema)
    assert guided(llm, json=schema | {"x-guidance": {"coerce_one_of": True}}).isdigit()


def test_long_chains_of_rules_do_not_overflow_the_stack(tiny):
    """In a process of its own, which an overflow would kill."""
    refs = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)} | {"7000": {"const": 7}}
    rules = [f"r{n}: r{n + 1}" for n in range(15_000)]
    terminals = [f"T{n}: {'(' * 28}T{n + 1}{')' * 28}" for n in range(3600)]
    guides = [
        {"json": {"$defs": refs, "$ref": "#/$defs/0"}},
        {"grammar": "\n".join(["start: r0", *rules, 'r15000: "r"'])},
        {"grammar": "\n".join(["start: T0", *terminals, 'T3600: "t"'])},
    ]
    code = (
        "import echoic, json, sys, threading\n"
        "llm = echoic.LLM(sys.argv[1], device='cpu')\n"
        "for guide in json.load(sys.stdin):\n"
        "    params = echoic.SamplingParams(guided_decoding=guide)\n"
        "    print(llm.generate('Say', params).outputs[0].text)\n"
        "print(threading.stack_size())"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", code, tiny], input=json.dumps(guides), text=True
    )
    assert said.split() == ["7", "r", "t", "0"]
