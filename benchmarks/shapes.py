"""Races llama.cpp on random GGUF files with the shapes of Gemma 4 E2B and gpt-oss-20b."""

import argparse
import math
import tempfile
from pathlib import Path

import gguf
import numpy as np
from stored_files import PROMPT, THREADS, decode, their_round

from echoic import LLM
from echoic.backends.cpu.limits import measure_bandwidth
from echoic.llm import client_of
from echoic.measure.speed import time_prefill

import peers
from report import cpu_name, judged, publish, table

GPT_OSS_LAYERS = 8  # Of 24.


def gemma4():
    """The keys, and each tensor's shape and type."""
    width, count, own = 1536, 35, 15
    slides = [(layer + 1) % 5 > 0 for layer in range(count)]
    inner = [6144 * (1 + (layer >= own)) for layer in range(count)]
    keys = {"block_count": count, "embedding_length": width, "feed_forward_length": inner}
    keys |= {"embedding_length_per_layer_input": 256, "final_logit_softcapping": 30.0}
    keys |= {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
    attention = {"head_count": 8, "head_count_kv": 1, "shared_kv_layers": count - own}
    attention |= {"sliding_window": 512, "sliding_window_pattern": slides}
    for ending, size in (("", 512), ("_swa", 256)):
        attention |= {f"key_length{ending}": size, f"value_length{ending}": size}
        keys[f"rope.dimension_count{ending}"] = size
    shapes = {"token_embd": (262144, width), "per_layer_token_embd": (262144, count * 256)}
    shapes |= {"per_layer_model_proj": (count * 256, width), "per_layer_proj_norm": (256,)}
    shapes |= {"output_norm": (width,), "rope_freqs": (256,)}
    for layer in range(count):
        size, norms = 256 if slides[layer] else 512, "attn post_attention ffn post_ffw post"
        each = {f"{name}_norm": (width,) for name in norms.split()}
        each |= {"attn_q": (8 * size, width), "attn_output": (width, 8 * size)}
        each |= {"attn_k": (size, width), "attn_v": (size, width), "attn_k_norm": (size,)}
        each |= {"ffn_gate": (inner[layer], width), "ffn_up": (inner[layer], width)}
        each |= {"ffn_down": (width, inner[layer]), "attn_q_norm": (size,)}
        each |= {"inp_gate": (256, width), "proj": (width, 256), "layer_output_scale": (1,)}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in each.items()}
    tensors = {f"{n}.weight": (own, "Q8_0" if own[1:] else "F32") for n, own in shapes.items()}
    return keys | {f"attention.{key}": value for key, value in attention.items()}, tensors


def gpt_oss():
    width, experts = 2880, 32
    keys = {"block_count": GPT_OSS_LAYERS, "embedding_length": width, "rope.freq_base": 1.5e5}
    keys |= {"feed_forward_length": width, "expert_feed_forward_length": width}
    keys |= {"expert_count": experts, "expert_used_count": 4, "rope.scaling.type": "yarn"}
    keys |= {"rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
    attention = {"head_count": 64, "head_count_kv": 8, "sliding_window": 128}
    attention |= {"key_length": 64, "value_length": 64}
    tensors = dict.fromkeys(("token_embd.weight", "output.weight"), ((201088, width), "Q8_0"))
    tensors["output_norm.weight"] = (width,), "F32"
    biased = {"attn_q": ((4096, width), "Q8_0"), "attn_output": ((width, 4096), "Q8_0")}
    biased |= dict.fromkeys(("attn_k", "attn_v"), ((512, width), "Q8_0"))
    biased |= {f"ffn_{n}_exps": ((experts, width, width), "MXFP4") for n in ("gate", "up", "down")}
    biased["ffn_gate_inp"] = (experts, width), "F32"
    for layer in range(GPT_OSS_LAYERS):
        for name, (shape, kind) in biased.items():
            tensors[f"blk.{layer}.{name}.weight"] = shape, kind
            tensors[f"blk.{layer}.{name}.bias"] = shape[:-1], "F32"
        for name, size in (
            ("attn_norm", width),
            ("post_attention_norm", width),
            ("attn_sinks", 64),
        ):
            tensors[f"blk.{layer}.{name}.weight"] = (size,), "F32"
    return keys | {f"attention.{key}": value for key, value in attention.items()}, tensors


def qwen3(layers, width, heads, kv_heads, inner, experts=0):
    """With SmolLM2's size of vocabulary, so that the head weighs little beside so few layers."""
    keys = {"block_count": layers, "embedding_length": width, "rope.freq_base": 1e6}
    keys |= {"feed_forward_length": inner, "attention.head_count": heads}
    keys |= {"attention.head_count_kv": kv_heads, "attention.key_length": 128}
    keys["attention.value_length"] = 128
    each = {"attn_q": (128 * heads, width), "attn_output": (width, 128 * heads)}
    each |= dict.fromkeys(("attn_k", "attn_v"), (128 * kv_heads, width))
    each |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (128,))
    each |= dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
    mlp = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    shapes = {"token_embd": (49152, width), "output_norm": (width,)}
    if experts:
        keys |= {
            "expert_count": experts,
            "expert_used_count": 8,
            "expert_feed_forward_length": inner,
        }
        mlp = {f"{name}_exps": (experts, *shape) for name, shape in mlp.items()}
        mlp["ffn_gate_inp"], shapes["output"] = (experts, width), (49152, width)
    shapes |= {f"blk.{n}.{name}": own for n in range(layers) for name, own in (each | mlp).items()}
    return keys, {
        f"{name}.weight": (own, "BF16" if own[1:] and "gate_inp" not in name else "F32")
        for name, own in shapes.items()
    }


def random_tensor(name, shape, kind, numbers):
    """A matrix keeps a row's length about as it is."""
    if kind == "F32" and (name.endswith("bias") or len(shape) == 1):
        return np.full(shape, name.endswith("weight"), np.float32)
    if kind == "BF16":
        bits = numbers.bit_generator.random_raw(math.prod(shape) // 4).view(np.uint16)
        bits &= 0x80FF
        bits |= 126 - (shape[-1].bit_length() + 1) // 4 * 2 << 7 & 0x7F00
        return bits.view(np.uint8).reshape(*shape[:-1], -1)
    if kind == "F32":
        return numbers.standard_normal(shape, np.float32) / np.float32(math.sqrt(shape[-1]))
    size = 34 if kind == "Q8_0" else 17
    words = numbers.bit_generator.random_raw(math.prod(shape) // 32 * size // 8)
    blocks = words.view(np.uint8).reshape(-1, size)
    if kind == "Q8_0":
        blocks[:, :2] = np.float16([1 / 74 / math.sqrt(shape[-1])]).view(np.uint8)
    else:
        blocks[:, 0] = 127 - round(math.log2(3 * math.sqrt(shape[-1])))
    return blocks.reshape(*shape[:-1], -1)


def write(path, architecture, keys, tensors):
    writer, numbers = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    keys = keys | {"context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-6}
    for key, value in keys.items():
        kind = gguf.GGUFValueType.get_type(value)
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else kind
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([f"t{n}" for n in range(tensors["token_embd.weight"][0][0])])
    writer.add_token_merges(["t 0"])
    for name, (shape, kind) in tensors.items():
        values = random_tensor(name, shape, kind, numbers)
        writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def speeds(path, rounds):
    with LLM(path, skip_tokenizer_init=True) as llm:
        ours, theirs, share = race(llm, path, rounds)
    for own, other, target in zip(ours, theirs, (1.5, 1.1), strict=True):
        yield f"{own:,.1f} / {other:,.1f} = {judged(own / other, target)}"
    yield f"{share:.0%}"


def race(llm, path, rounds):
    """Each engine's best rates of prefill and of decoding, and the share of the bandwidth at
    which we decode."""
    ours, theirs, bandwidths = [], [], []
    for _ in range(rounds):
        prefill = time_prefill(llm, PROMPT, 1).tokens_per_second
        ours.append((prefill, decode(llm)))
        bandwidths.append(measure_bandwidth(llm.kernels, THREADS))
        theirs += [their_round(path, flash) for flash in ("on", "off")]
    best = [list(map(max, zip(*own, strict=True))) for own in (ours, theirs)]
    share = best[0][1] * client_of(llm).info.cost.step_bytes / max(bandwidths)
    return *best, share


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    args = parser.parse_args()
    peers.install_llama_cpp(["llama-batched-bench"])
    rows = [("", f"prefill, {PROMPT} tokens", "decode", "decode, as a share of the bandwidth")]
    for name, architecture, shape in (
        ("Gemma 4 E2B, Q8_0", "gemma4", gemma4),
        (f"gpt-oss-20b, {GPT_OSS_LAYERS} of 24 layers, MXFP4", "gpt-oss", gpt_oss),
    ):
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder) / "model.gguf", architecture, *shape())
            rows.append((name, *speeds(path, args.rounds)))
    publish("shapes", f"{cpu_name()}, {THREADS} threads.\n\n{table(rows)}", args.write)


if __name__ == "__main__":
    main()
