import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from echoic.backends.torch import kernels

SHARED_BYTES = {80: 99 << 10, 89: 99 << 10, 90: 227 << 10}  # sm_86 runs sm_80's code, in less room.
LATER = [(89, "bfloat16"), (90, "float16"), (89, "float32"), (90, "float32")]


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        (80, "bfloat16"),
        (90, "bfloat16"),
        *(pytest.param(*c, marks=pytest.mark.slow) for c in LATER),
    ],
)
def test_every_kernel_compiles_and_no_batch_size_makes_another(capability, dtype):
    command = [
        sys.executable,
        Path(__file__).with_name("compile_kernels.py"),
        str(capability),
        dtype,
    ]
    found = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    assert {k["name"] for k in found["kernels"]} == set(re.findall(r"^ +(_\w+)\[", source, re.M))
    for kernel in found["kernels"]:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        multiplies = kernel["name"] in ("_matmul", "_attend")
        assert kernel["tensor_cores"] == (multiplies and dtype != "float32"), kernel
    assert len(set(found["counts"][1:])) == 1
