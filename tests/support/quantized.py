"""Quantized safetensors with random values. A scheme gives a layer's weights and its tensors."""

from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from support.models import edit_json, save_tokenizer

FLOAT4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _words(levels, bits):
    """Along the last axis, from the lowest bits on."""
    stream = (levels[..., None] >> np.arange(bits) & 1).reshape(*levels.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return np.ascontiguousarray(np.packbits(stream, -1, "little")).view(np.int32)


def _scales(numbers, shape, size):
    return (numbers.uniform(0.5, 1.5, shape) * size).astype(np.float16)


def _affine(numbers, rows, columns, bits, size, shuffled=False, symmetric=False):
    groups = np.arange(columns) // (columns if size == -1 else size)
    groups = numbers.permutation(groups) if shuffled else groups
    shape, middle = (rows, groups.max() + 1), 1 << bits - 1
    levels, scales = numbers.integers(0, 1 << bits, (rows, columns)), _scales(numbers, shape, 0.1)
    zeros = np.full(shape, middle) if symmetric else numbers.integers(0, 1 << bits, shape)
    scales /= middle
    weights = (levels - zeros[:, groups]) * scales.astype(float)[:, groups]
    return weights, levels, zeros, scales, groups.astype(np.int32)


def awq(numbers, rows, columns, size):
    def words(values):
        return _words(values.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1, rows), 4)

    weights, levels, zeros, scales, _ = _affine(numbers, rows, columns, 4, size)
    return weights, {"qweight": words(levels), "qzeros": words(zeros), "scales": scales.T}


def gptq(numbers, rows, columns, bits, size, shuffled=False, less=1):
    weights, levels, zeros, scales, groups = _affine(numbers, rows, columns, bits, size, shuffled)
    stored = {"qweight": _words(levels, bits).T, "qzeros": _words(zeros.T - less, bits)}
    return weights, stored | {"scales": scales.T, "g_idx": groups}


def packed(numbers, rows, columns, bits, size, shuffled=False, symmetric=True):
    weights, levels, zeros, scales, groups = _affine(
        numbers, rows, columns, bits, size, shuffled, symmetric
    )
    stored = {"weight_packed": _words(levels, bits), "weight_scale": scales}
    stored["weight_shape"] = np.array([rows, columns])
    stored |= {} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}
    return weights, stored | ({"weight_g_idx": groups} if shuffled else {})


def int8(numbers, rows, columns):
    weights, levels, _, scales, _ = _affine(numbers, rows, columns, 8, -1, symmetric=True)
    return weights, {"weight": (levels - 128).astype(np.int8), "weight_scale": scales}


def _fp8(values):
    stored = torch.from_numpy(values).to(torch.float8_e4m3fn)
    return stored, stored.double().numpy()


def fp8(numbers, rows, columns, block=(None, None), name="weight_scale"):
    height, width = block[0] or rows, block[1] or columns
    stored, values = _fp8(numbers.normal(0, 60, (rows, columns)).clip(-448, 448))
    scales = _scales(numbers, (-(-rows // height), -(-columns // width)), 1e-3).astype(np.float32)
    weights = values * scales.repeat(height, 0).repeat(width, 1)[:rows, :columns]
    own = scales if any(block) else scales.reshape(())
    return weights, {"weight": stored, name: own, "input_scale": np.float32([9])}


def _float4(numbers, rows, columns):
    levels = numbers.integers(0, 16, (rows, columns))
    return FLOAT4[levels], _words(levels, 4).view(np.uint8)


def mxfp4(numbers, rows, columns, names=("weight_packed", "weight_scale"), inner=(-1,)):
    values, stored = _float4(numbers, rows, columns)
    powers = numbers.integers(119, 123, (rows, columns // 32)).astype(np.uint8)
    weights = values * (2.0 ** (powers - 127.0)).repeat(32, 1)
    return weights, dict(zip(names, (stored.reshape(rows, *inner), powers), strict=True))


def nvfp4(numbers, rows, columns, divides):
    values, stored = _float4(numbers, rows, columns)
    own, scales = _fp8(numbers.uniform(50, 400, (rows, columns // 16)))
    factor = np.float32([numbers.uniform(5e-5, 1e-4)])
    if divides:
        tensors = {"weight_packed": stored, "weight_global_scale": 1 / factor}
    else:
        tensors = {"weight": stored, "weight_scale_2": factor.reshape(())}
    return values * scales.repeat(16, 1) * factor, tensors | {"weight_scale": own}


def _compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}


def _gptq(bits, size, **options):
    config = {"quant_method": "gptq", "bits": bits, "group_size": size}
    config |= {"checkpoint_format": "gptq_v2"} if options.get("less") == 0 else {}
    return config, partial(gptq, bits=bits, size=size, **options)


def _packed(bits, size, **options):
    config = _compressed(num_bits=bits, group_size=None if size == -1 else size)
    return config, partial(packed, bits=bits, size=size, **options)


SCHEMES = {
    "awq": ({"quant_method": "awq", "bits": 4, "version": "GEMM"}, partial(awq, size=128)),
    "awq, groups of 64": ({"quant_method": "awq", "group_size": 64}, partial(awq, size=64)),
    "gptq": _gptq(4, 128),
    "gptq, act-order": _gptq(4, 32, shuffled=True),
    "gptq, one group": _gptq(4, -1),
    "gptq, version 2": _gptq(4, 128, less=0),
    "gptq, 2 bits": _gptq(2, 64),
    "gptq, 3 bits": _gptq(3, 128, shuffled=True),
    "gptq, 8 bits": _gptq(8, 128),
    "packed": _packed(4, 128),
    "packed, zero points and act-order": _packed(4, 64, shuffled=True, symmetric=False),
    "packed, 8 bits by row": _packed(8, -1),
    "int8": (_compressed(num_bits=8), int8),
    "fp8 by tensor": ({"quant_method": "fp8"}, fp8),
    "fp8 by row": (_compressed(num_bits=8), partial(fp8, block=(1, None))),
    "fp8 by block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        partial(fp8, block=(128, 128), name="weight_scale_inv"),
    ),
    "mxfp4": (_compressed(num_bits=4, group_size=32), mxfp4),
    "mxfp4 in blocks": (
        {"quant_method": "mxfp4"},
        partial(mxfp4, names=("weight_blocks", "weight_scales"), inner=(-1, 16)),
    ),
    "nvfp4": (_compressed(num_bits=4, group_size=16), partial(nvfp4, divides=True)),
    "nvfp4 of modelopt": ({"quant_method": "modelopt"}, partial(nvfp4, divides=False)),
}
"""Each `quantization_config`, and its layers."""


def save_quantized(model, folder, config, scheme, skips=lambda name: False):
    """Returns the `transformers` model that has the decoded weights."""
    model.save_pretrained(folder)
    path, numbers = folder / "model.safetensors", np.random.default_rng(0)
    decoded, stored = load_file(path), {}
    for name, tensor in decoded.items():
        stored[name] = tensor.clone()
        if name.endswith("_proj.weight") and not skips(name):
            weights, tensors = scheme(numbers, *stored.pop(name).shape)
            decoded[name] = torch.from_numpy(weights).float()
            for own, values in tensors.items():
                values = values if torch.is_tensor(values) else torch.from_numpy(values.copy("C"))
                stored[name.removesuffix("weight") + own] = values
    save_file(decoded, path)
    reference = type(model).from_pretrained(folder, attn_implementation="eager")
    for parameter in reference.parameters():  # They may be views of the file.
        parameter.data = parameter.data.clone()
    save_file(stored, path)
    edit_json(folder / "config.json", quantization_config=config)
    save_tokenizer(folder)
    return reference
