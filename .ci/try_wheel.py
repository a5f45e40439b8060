"""Uses an installed wheel, with a model that it makes up."""

import json
import subprocess
import sys
import tempfile
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, models

import echoic

assert Path(echoic.__file__).is_relative_to(sys.prefix), echoic.__file__
assert not any(map(find_spec, ("torch", "transformers", "ray")))
assert (files("echoic.serve") / "page" / "index.html").is_file()
with tempfile.TemporaryDirectory() as name:
    folder, letters = Path(name), "abcdefghijklmnopqrstuvwxyz"
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config = shape | {"model_type": "llama", "num_attention_heads": 2, "vocab_size": len(letters)}
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer(models.BPE({c: n for n, c in enumerate(letters)}, [])).save(
        str(folder / "tokenizer.json")
    )
    command = [Path(sys.executable).with_name("echoic"), "generate", folder, letters, "--raw"]
    text = subprocess.check_output(
        [*command, "--load-format=dummy", "--max-tokens=9", "--ignore-eos"]
    )
    assert len(text.replace(b" ", b"").strip()) == 9, text
    print("The wheel says:", text.decode().strip())
