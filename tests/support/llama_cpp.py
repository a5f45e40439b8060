"""llama.cpp's source and tools, where `benchmarks/peers.py` has installed them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from echoic.measure.accuracy import mean_kl

from support.gguf_files import vocabulary_keys
from support.models import VOCABULARY, tokens
from support.runs import context_logits

HOME = Path(os.environ.get("ECHOIC_PEERS") or "~/.cache/echoic-peers").expanduser()
SOURCE = "source/vendor/llama.cpp"
# The converter knows tokenizers by their hashes, so a generated one must be handed to it.
_CONVERT = """
import sys
sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf as script

def set_vocab(self):
    for key, value in {keys!r}.items():
        kinds = script.gguf.GGUFValueType
        kind = kinds.UINT32 if key.endswith("_id") else kinds.get_type(value)
        self.gguf_writer.add_key_value(key, value, kind)
    self.gguf_writer.add_token_merges(["a b"])

def patched(*arguments, find=script.get_model_class, **options):
    (found := find(*arguments, **options)).set_vocab = set_vocab
    return found

script.get_model_class = patched
patched("LlamaForCausalLM")  # Some classes only hand over to one that derives from it.
for arguments in {jobs!r}:
    sys.argv[1:] = arguments
    script.main()
"""


def peer_file(name):
    if not (HOME / name).exists():
        pytest.skip(f"needs {name}, which benchmarks/stored_files.py puts under ECHOIC_PEERS")
    return HOME / name


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-1000:]
    return done.stdout


def convert(jobs, special=()):
    """Each job is a folder, a file, and the converter's flags."""
    jobs = [[str(a), "--outfile", str(b), "--outtype", "f32", *flags] for a, b, *flags in jobs]
    run(
        sys.executable,
        "-c",
        _CONVERT.format(keys=vocabulary_keys(special), jobs=jobs),
        peer_file(SOURCE),
    )


def quantize(source, target, kind):
    run(peer_file("build/bin/llama-quantize"), "--allow-requantize", source, target, kind)
    return target


def _logprobs(path, text, scratch):
    """The tokens of the text's first 128, and llama.cpp's logprobs after those from 64 to 126."""
    (scratch / "text").write_text(text)
    flags = "-c 128 -b 128 --chunks 1 -ctk f32 -ctv f32 -fa off -t 1 --kl-divergence-base"
    tool = peer_file("build/bin/llama-perplexity")
    run(tool, "-m", path, "-f", scratch / "text", *flags.split(), scratch / "logits")
    data = (scratch / "logits").read_bytes()
    rows = np.frombuffer(data, [("step", "f4"), ("least", "f4"), ("", "u2", VOCABULARY)], -1, 532)
    found = rows["least"][:, None] + rows["step"][:, None] * rows["f2"]
    return np.frombuffer(data, "i4", 128, 20).tolist(), found


def divergence(llm, path, scratch):
    """The mean KL of `llm` from llama.cpp on the file at `path`."""
    text = "".join(chr(32 + token % 90) for token in tokens(400))
    prompt, expected = _logprobs(path, text, scratch)
    return mean_kl(expected, context_logits(llm, prompt)[64:-1])
