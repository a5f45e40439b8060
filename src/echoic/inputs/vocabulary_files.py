"""The tokenizer.json that a folder lacks, from vocab.json and merges.txt or from SentencePiece.

Those files do not say how text is split, so the tokenizer's class in `transformers` decides.
"""

import base64
import importlib
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from echoic.errors import CheckpointError
from echoic.inputs import token_pipelines as pipelines
from echoic.inputs.files import read_model_json, read_model_text
from echoic.inputs.token_pipelines import SPACE, TOKEN_FLAGS, Splitting
from echoic.inputs.tokenizer_settings import named_tokens, special_entries, token_text

_MERGES, _PIECES, _T5_PIECES = ("vocab.json", "merges.txt"), ("tokenizer.model",), ("spiece.model",)
VOCABULARY_FILES = (*_MERGES, *_PIECES, *_T5_PIECES)
_WAYS_OUT = "name another source with tokenizer=, or pass token ids with skip_tokenizer_init=True"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4

Settings = Mapping[str, Any]


class _Tokens:
    """A vocabulary with its added tokens, each at the id that the files give it."""

    def __init__(
        self, texts: Mapping[int, str], whole: Mapping[int, bool], settings: Settings
    ) -> None:
        """`whole` has the vocabulary's own tokens that are never split, and which are special."""
        listed = {int(n): own for n, own in (settings["added_tokens_decoder"] or {}).items()}
        self.texts = {**texts, **{n: own["content"] for n, own in listed.items()}}
        self.ids = {text: number for number, text in self.texts.items()}
        added: dict[int, Any] = {n: {"special": special} for n, special in whole.items()}
        for token in special_entries(settings):
            if (number := self.ids.get(token_text(token))) is not None:
                flags = token if isinstance(token, dict) else added.get(number, {})
                added[number] = flags | {"special": True}
        added |= listed
        for text in self.ids.keys() & named_tokens(settings).values():
            added[self.ids[text]] = added[self.ids[text]] | {"special": True}
        self.added = [
            {"id": n, "content": self.texts[n]} | {f: bool(own.get(f)) for f in TOKEN_FLAGS}
            for n, own in sorted(added.items())
        ]


_Built = tuple[dict[str, Any], _Tokens]


def _byte_level(
    folder: Path, settings: Settings, splitting: Splitting | None = None, composes: bool = False
) -> _Built:
    """Without a `splitting`, GPT-2's applies, which the library has built in."""
    vocabulary = read_model_json(folder / "vocab.json")
    tokens = _Tokens({number: text for text, number in vocabulary.items()}, {}, settings)
    lines = read_model_text(folder / "merges.txt").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    definition = pipelines.bpe_pipeline(splitting or Splitting(()), prefixed=False)
    steps = definition["pre_tokenizer"]["pretokenizers"]
    prefixed = bool(settings.get("add_prefix_space"))
    steps[-1] = steps[-1] | {"use_regex": not splitting, "add_prefix_space": prefixed}
    definition["normalizer"] = {"type": "NFC"} if composes else None
    definition["model"] |= {"vocab": tokens.ids, "merges": merges}
    return definition, tokens


def _pieces(folder: Path, settings: Settings) -> _Built:
    """With the file's own rules for spaces."""
    model = _read_sentencepiece(folder / "tokenizer.model", "BPE")
    rules, is_legacy = model.normalizer_spec, settings.get("legacy", True)
    definition, tokens = _joined_pieces(model, settings, rules.add_dummy_prefix)
    steps = definition["normalizer"]["normalizers"]
    if rules.add_dummy_prefix and not is_legacy:
        del steps[0]
        definition["pre_tokenizer"] = _marked_spaces("first")
    if rules.remove_extra_whitespaces:
        surplus = {"Regex": r"\A +| +\z|(?<= ) +"}
        steps.insert(0, {"type": "Replace", "pattern": surplus, "content": ""})
    steps[:0] = _character_map(model)
    for token in tokens.added:  # A normalized one would be found only after a space.
        token["normalized"] &= not rules.add_dummy_prefix
    return definition, tokens


def _llama_pieces(folder: Path, settings: Settings) -> _Built:
    """Llama's class has rules for spaces of its own."""
    prefixed = settings.get("add_prefix_space") is not False
    model = _read_sentencepiece(folder / "tokenizer.model", "BPE")
    definition, tokens = _joined_pieces(model, settings, prefixed)
    scheme = "never" if not prefixed else "always" if settings.get("legacy") else "first"
    return definition | {"normalizer": None, "pre_tokenizer": _marked_spaces(scheme)}, tokens


def _joined_pieces(model: Any, settings: Settings, prefixed: bool) -> _Built:
    pieces, kinds = dict(enumerate(model.pieces)), (_UNKNOWN, _CONTROL, _USER_DEFINED)
    whole = {n: own.type != _USER_DEFINED for n, own in pieces.items() if own.type in kinds}
    tokens = _Tokens({n: own.piece for n, own in pieces.items()}, whole, settings)
    joinable = [n for n, own in pieces.items() if own.type in (_NORMAL, _USER_DEFINED)]
    ranked = [tokens.texts[n] for n in sorted(joinable, key=lambda n: -pieces[n].score)]
    definition = pipelines.bpe_pipeline(Splitting((), byte_level=False), prefixed)
    definition["model"] |= {
        "vocab": tokens.ids,
        "merges": pipelines.merges_of(ranked, set(ranked)),
        "unk_token": tokens.texts[model.trainer_spec.unk_id],
        "fuse_unk": True,
    }
    return definition, tokens


def _t5_pieces(folder: Path, settings: Settings) -> _Built:
    """T5's sentinels follow the pieces, and count down."""
    model = _read_sentencepiece(folder / "spiece.model", "UNIGRAM")
    pieces, sentinels = list(model.pieces), settings.get("extra_ids", 100)
    if sentinels not in range(1 << 16):
        raise ValueError(f"extra_ids={sentinels!r} is no number of sentinels")
    texts = [own.piece for own in pieces] + [f"<extra_id_{n}>" for n in range(sentinels)][::-1]
    whole = [n for n, own in enumerate(pieces) if own.type == _CONTROL]
    whole += range(len(pieces), len(texts))
    tokens = _Tokens(dict(enumerate(texts)), dict.fromkeys(whole, True), settings)
    if max(tokens.texts) >= len(tokens.texts):
        raise ValueError(f"the added tokens leave a gap below the id {max(tokens.texts)}")
    scores = [own.score for own in pieces] + [0.0] * (len(tokens.texts) - len(pieces))
    vocabulary = [(tokens.texts[n], score) for n, score in enumerate(scores)]
    spaces = _marked_spaces("always") | {"split": True}
    splits = [{"type": "WhitespaceSplit"}, spaces]
    return {
        "normalizer": {"type": "Sequence", "normalizers": _character_map(model)},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "decoder": spaces,
        "model": {"type": "Unigram", "vocab": vocabulary, "unk_id": model.trainer_spec.unk_id},
    }, tokens


def _marked_spaces(scheme: str) -> dict[str, Any]:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}


def _character_map(model: Any) -> list[dict[str, Any]]:
    table = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    return [{"type": "Precompiled", "precompiled_charsmap": table}] if table else []


def _read_sentencepiece(path: Path, algorithm: str) -> Any:
    try:
        messages = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
        errors = importlib.import_module("google.protobuf.message")
    except ImportError as error:
        raise CheckpointError(
            f"reading {path} needs the packages sentencepiece and protobuf: {error}"
        ) from None
    try:
        model = messages.ModelProto.FromString(path.read_bytes())
    except errors.DecodeError:
        model = None
    if not (model and model.pieces and model.HasField("normalizer_spec")):
        raise CheckpointError(f"{path} is damaged, or is no SentencePiece model; {_WAYS_OUT}")
    if (found := messages.TrainerSpec.ModelType.Name(model.trainer_spec.model_type)) != algorithm:
        raise CheckpointError(
            f"{path} is a {found} model, and its tokenizer's class needs {algorithm}; {_WAYS_OUT}"
        )
    return model


class TokenizerClass(NamedTuple):
    files: tuple[str, ...]
    build: Callable[[Path, Settings], _Built]
    defaults: Mapping[str, str]
    """The special tokens that no file needs to name."""
    frame: tuple[str, str] | None = None
    """The tokens before and after a text, by name or text. Otherwise the settings choose."""

    def definition(self, folder: Path, settings: Settings) -> str:
        if lacking := [name for name in self.files if not (folder / name).exists()]:
            raise CheckpointError(
                f"{folder} has no tokenizer.json, and no {' or '.join(lacking)} to make one from; "
                f"{_WAYS_OUT}"
            )
        definition, tokens = self.build(folder, settings)
        named = named_tokens(settings)
        asked = [f"{own}_token" * bool(settings.get(f"add_{own}_token")) for own in ("bos", "eos")]
        before, after = (
            {
                name: (tokens.ids[text], text)
                for name in side.split()
                if (text := named.get(name, name)) in tokens.ids
            }
            for side in self.frame or asked
        )
        definition["post_processor"] = pipelines.framing(before, after)
        return json.dumps(definition | {"added_tokens": tokens.added})


def _roles(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": text for role, text in tokens.items()}


_END = "<|endoftext|>"
_GPT2, _QWEN = _roles(bos=_END, eos=_END, unk=_END), _roles(eos=_END, unk=_END, pad=_END)
_LLAMA = _roles(bos="<s>", eos="</s>", unk="<unk>")
_BART = _LLAMA | _roles(cls="<s>", sep="</s>", pad="<pad>", mask="<mask>")
_GEMMA = _roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
_T5 = _roles(eos="</s>", unk="<unk>", pad="<pad>")
_qwen = partial(_byte_level, composes=True)
_CLASSES = {
    "Bart": TokenizerClass(_MERGES, _byte_level, _BART, ("cls_token", "sep_token")),
    "Gemma": TokenizerClass(_PIECES, _pieces, _GEMMA),
    "GPT2": TokenizerClass(_MERGES, _byte_level, _GPT2),
    "Llama": TokenizerClass(_PIECES, _llama_pieces, _LLAMA),
    "Qwen2": TokenizerClass(_MERGES, partial(_qwen, splitting=pipelines.QWEN2), _QWEN),
    "Qwen3_5": TokenizerClass(_MERGES, partial(_qwen, splitting=pipelines.QWEN35), _QWEN),
    "T5": TokenizerClass(_T5_PIECES, _t5_pieces, _T5, ("", "eos_token")),
    "Whisper": TokenizerClass(
        _MERGES, _byte_level, _GPT2, ("<|startoftranscript|> <|notimestamps|>", "eos_token")
    ),
}
_CLASSES["Roberta"] = _CLASSES["Bart"]
# These models' files name the class of an older relative, which `transformers` overrules.
_BORROWED = {
    ("Qwen2", "qwen3_5"): _CLASSES["Qwen3_5"],
    ("Llama", "mistral"): TokenizerClass(_PIECES, _pieces, _LLAMA),
    ("Llama", "phi3"): TokenizerClass(_PIECES, _pieces, _LLAMA),
}
_IMPLIED = {"bart": "Bart", "gemma": "Gemma", "qwen": "Qwen2", "t5": "T5", "whisper": "Whisper"}
_IMPLIED |= dict.fromkeys(("llama", "mistral", "phi3"), "Llama")


def find_class(folder: Path) -> TokenizerClass:
    """The one that the configs name, or else the one that the start of `model_type` implies."""
    own, config = (read_model_json(folder / n) for n in ("tokenizer_config.json", "config.json"))
    named = own.get("tokenizer_class") or config.get("tokenizer_class")
    model_type = str(config.get("model_type"))
    implied = next((name for start, name in _IMPLIED.items() if model_type.startswith(start)), "")
    name = str(named or implied).removesuffix("Fast").removesuffix("Tokenizer")
    if name not in _CLASSES:
        raise CheckpointError(
            f"{folder} has no tokenizer.json, which tokenizer_class={named!r:.100} needs (those of "
            f"{', '.join(_CLASSES)} do without); {_WAYS_OUT}"
        )
    for (lender, start), borrowed in _BORROWED.items():
        if name == lender and model_type.startswith(start):
            return borrowed
    return _CLASSES[name]
