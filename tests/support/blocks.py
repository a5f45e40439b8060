"""Random blocks of each encoding. Any bytes are a block, so only the scales need choosing."""

import numpy as np

from echoic.graph.encodings import block_of, decode

# Where a block's float16 scales are, if it is not just at its start.
_HALVES = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q2_K": [80, 82]}
_HALVES |= {"Q3_K": [108], "Q6_K": [208], "TQ1_0": [52], "TQ2_0": [64]}


def random_blocks(encoding, rows, columns, seed=0, size=0.15):
    """Rows whose weights are about `size`, with scales of both signs that differ fourfold."""
    numbers, block = np.random.default_rng(seed), block_of(encoding)
    count = rows * -(-columns // block.weights)
    blocks = numbers.integers(0, 256, (count, block.bytes), np.uint8)
    factors = numbers.uniform(0.4, 1.6, (count, 1)) * numbers.choice([-1, 1], (count, 1))

    def put(at, values, kind):
        values = values.astype(kind).view(np.uint8)
        blocks[:, at : at + values.shape[1]] = values

    def scale(by):
        if encoding == "MXFP4":
            put(0, np.log2(abs(factors) * by).round() + 127, np.uint8)
        elif encoding == "NVFP4":
            put(36, factors * by, np.float32)
        elif encoding == "FP8" or encoding.startswith("affine"):
            put(0, factors * by, np.float32)
        else:
            for at in _HALVES.get(encoding, [0]):
                put(at, factors * by, np.float16)

    if encoding.startswith("affine"):
        put(4, numbers.integers(0, 1 << int(encoding[6]), (count, 1)), np.float16)
    if encoding == "NVFP4":
        blocks[:, :4] &= 127
    scale(1)
    scale(size / np.sqrt((decode(blocks, encoding) ** 2).mean()))
    return blocks.reshape(rows, -1)
