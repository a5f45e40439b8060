"""Embedders, rerankers and an adapter whose bits are pinned. Their weights follow from names."""

import hashlib
import json

import numpy as np

from echoic import LLM, LoRARequest
from echoic.graph.weights import widen
from echoic.loading.safetensors import write_safetensors

from support import pinned
from support.models import tokens

ENCODERS = {
    path.stem: json.loads(path.read_text()) for path in sorted(pinned.DATA.glob("encoders/*.json"))
}
_SETTINGS = {}, {"dtype": "float32"}, {"quantization": "int8"}


def encoder_results(name, folder):
    """For each of the settings, the digest of its vectors and its fingerprint."""
    pinned.save_files(ENCODERS[name], folder)
    texts, found = ["a", "The tide rises. " * 18], []
    for settings in _SETTINGS:
        with LLM(folder, device="cpu", **settings) as llm:
            vectors = llm.rerank("Tides?", texts) if "reranker" in name else llm.embed(texts)
            found += [hashlib.sha256(vectors.tobytes()).hexdigest()[:16], llm.fingerprint]
    return found


def adapter_results(folder):
    """The digest of an output for each of the settings, and the adapter's own."""
    tensors, found = {}, []
    for name, (rows, *columns) in pinned.MODELS["llama"]["tensors"].items():
        for side, shape in [("A", (6, *columns)), ("B", (rows, 6))] * ("_proj" in name):
            own = f"base_model.model.{name.removesuffix('weight')}lora_{side}.weight"
            tensors[own] = widen(pinned.random_tensor(own, shape)).reshape(shape) * np.float32(1.1)
    write_safetensors(pinned.save("llama", folder) / "adapter_model.safetensors", tensors, {})
    (folder / "adapter_config.json").write_text('{"lora_alpha": 16}')
    request = LoRARequest("pinned", 1, folder)
    for settings in _SETTINGS:
        with LLM(folder, device="cpu", **settings) as llm:
            found.append(
                pinned.digest_of(llm.generate(tokens(70), pinned.PARAMS, lora_request=request))
            )
            digest = llm._client.load_adapter(request).digest
    return [*found, digest]
