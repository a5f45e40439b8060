"""Quantized files that are the same on every machine. As in `pinned`, only add."""

import hashlib
import json
import struct
import zlib

import numpy as np

from echoic import LLM

from support import pinned

# GGUF's number, a block's weights and bytes, and where its float16 scales are.
_TYPES = [(2, 32, 18, [0]), (3, 32, 20, [0, 2]), (6, 32, 22, [0]), (7, 32, 24, [0, 2])]
_TYPES += [(8, 32, 34, [0]), (10, 256, 84, [80, 82]), (11, 256, 110, [108]), (12, 256, 144, [0, 2])]
_TYPES += [(13, 256, 176, [0, 2]), (14, 256, 210, [208]), (20, 32, 18, [0]), (23, 256, 136, [0])]
_TYPES += [(39, 32, 17, []), (40, 64, 36, [])]
_SIZES = {"block_count": 2, "context_length": 512, "embedding_length": 256}
_SIZES |= {"feed_forward_length": 256, "attention.head_count": 8}
_LAYER = "attn_norm ffn_norm attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down"


def _random(name, *shape):
    words = np.random.SFC64(zlib.crc32(name.encode())).random_raw(np.prod(shape))
    return words.astype(np.uint8).reshape(shape)


def _text(text):
    return struct.pack("<Q", len(text)) + text.encode()


def _gguf(folder):
    """A Llama with a matrix of each type that has kernels."""
    keys = [_text("general.architecture") + struct.pack("<I", 8) + _text("llama")]
    keys += [_text(f"llama.{key}") + struct.pack("<II", 4, n) for key, n in _SIZES.items()]
    keys += [_text("llama.attention.layer_norm_rms_epsilon") + struct.pack("<If", 6, 1e-5)]
    names = [
        "token_embd",
        "output_norm",
        *(f"blk.{n}.{own}" for n in range(2) for own in _LAYER.split()),
    ]
    entries, data, types = [], b"", iter(_TYPES * 2)
    for name in names:
        if name.endswith("norm"):
            kind, shape, stored = 0, [256], (0.5 + _random(name, 256) / 256).astype("<f4")
        else:
            (kind, weights, size, halves), shape = next(types), [256, 256]
            stored = _random(name, 256 * 256 // weights, size)
            stored[:, [at + 1 for at in halves]] = 0x14 if weights == 32 else 0x04
            if not halves:  # Their scales are bytes.
                stored[:, : size % 16] = stored[:, : size % 16] % 4 + (118 if size == 17 else 8)
        entries.append(
            _text(f"{name}.weight")
            + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, len(data))
        )
        data += stored.tobytes()
    header = struct.pack("<4sIQQ", b"GGUF", 3, len(entries), len(keys)) + b"".join(keys + entries)
    (folder / "model.gguf").write_bytes(header + bytes(-len(header) % 32) + data)


def _gptq_layer(name, rows, columns):
    groups, base = -(-columns // 32), name.removesuffix("weight")
    order = np.argsort(_random(name, columns), kind="stable")
    yield f"{base}qweight", "I32", _random(name, -(-columns // 8), rows * 4).view("<i4")
    yield f"{base}qzeros", "I32", _random(base, groups, -(-rows // 8) * 4).view("<i4")
    yield f"{base}scales", "F16", (_random(base, groups, rows) / 2**14).astype("<f2")
    yield f"{base}g_idx", "I32", (order // 32).astype("<i4")


def _fp8_layer(name, rows, columns):
    yield name, "F8_E4M3", _random(name, rows, columns) & 0xBF
    yield f"{name}_scale", "F32", (_random(name, rows, 1) / 2**10).astype("<f4")


def _safetensors(folder, layer, **settings):
    header, data, model = {}, b"", pinned.MODELS["llama"]
    for key, shape in model["tensors"].items():
        plain = [(key, "BF16", pinned.random_tensor(key, shape).reshape(shape))]
        for name, dtype, values in layer(key, *shape) if "_proj" in key else plain:
            offsets = [len(data), len(data := data + values.tobytes())]
            header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config = model["files"]["config.json"] | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


FILES = {
    "gguf": _gguf,
    "gptq": lambda folder: _safetensors(folder, _gptq_layer, quant_method="gptq", group_size=32),
    "fp8": lambda folder: _safetensors(folder, _fp8_layer, quant_method="fp8"),
}


def results(name, folder):
    """By default and in float32: digests of an output, of the model, and of its saved weights."""
    folder.mkdir(exist_ok=True)
    FILES[name](folder)
    found = []
    for dtype in ("auto", "float32"):
        with LLM(folder, device="cpu", dtype=dtype, skip_tokenizer_init=True) as llm:
            llm.save(folder / dtype)
            saved = hashlib.sha256((folder / dtype / "packed.safetensors").read_bytes())
            output = llm.generate(pinned.prompt_for("llama"), pinned.PARAMS)
            found += [pinned.digest_of(output), llm.fingerprint, saved.hexdigest()[:16]]
    return found
