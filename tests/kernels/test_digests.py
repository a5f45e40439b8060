"""The same bits on every CPU and in every release, until the numerics version changes."""

import pytest

from echoic.backends.cpu.kernels import NUMERICS_VERSION

from support.dummy import dummy_llm, output_digest
from support.native import SETS

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
CASES = {
    "bfloat16": {},
    "float16": {"dtype": "float16", "config": {"rope_scaling": YARN}},
    "float32": {"dtype": "float32"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}
# To change a digest, raise NUMERICS_VERSION: users' stored results depend on it.
DIGESTS = {
    1: {
        "int8": "142b6c5e9697c01c",
        "int4": "5175e3e1046f23ff",
        "bfloat16": "706c40e6e3f8db96",
        "float16": "841066e36433350e",
        "float32": "dd908020e8ff8f5d",
    }
}


@pytest.mark.parametrize("kernels", SETS)
@pytest.mark.parametrize("case", CASES)
def test_outputs_match_the_committed_digests(tmp_path, monkeypatch, kernels, case):
    monkeypatch.setenv("ECHOIC_KERNELS", kernels)
    with dummy_llm(tmp_path, **CASES[case]) as llm:
        assert llm.kernels == kernels
        assert output_digest(llm) == DIGESTS[NUMERICS_VERSION][case]
