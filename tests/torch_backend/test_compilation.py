import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from echoic.backends.torch import kernels

SHARED_BYTES = {80: 99 << 10, 89: 99 << 10, 90: 227 << 10}  # sm_86 runs sm_80's code, in less room.
LATER = [
    *((n, "bfloat16") for n in SHARED_BYTES),
    (90, "float16"),
    *((n, "float32") for n in SHARED_BYTES),
]


def compile_all(capability, dtype, chosen="some", **env):
    script = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, str(capability), dtype, chosen]
    env = os.environ | {"TRITON_INTERPRET": "0"} | env
    return json.loads(subprocess.check_output(command, env=env))


@pytest.mark.parametrize(
    ("capability", "dtype", "chosen"),
    [(90, "bfloat16", "some")]
    + [pytest.param(*case, "all", marks=pytest.mark.slow) for case in LATER],
)
def test_every_kernel_compiles_without_spills_and_no_batch_size_makes_another(
    capability, dtype, chosen
):
    found = compile_all(capability, dtype, chosen)
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    assert {k["name"] for k in found["kernels"]} == set(
        re.findall(r"^ +(_[a-z_]+)\[", source, re.M)
    )
    for kernel in found["kernels"]:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert kernel["STACK"] == kernel["LOCAL"] == 0, kernel
        multiplies = kernel["name"] in ("_matmul", "_attend") and dtype != "float32"
        multiplies &= not kernel["constants"].startswith("[0, ")  # A matrix without inputs.
        has_wgmma = capability == 90 and not kernel["constants"].endswith(
            ("16, 16]", "16, 32, 64]")
        )
        assert kernel["apart"], kernel
        assert kernel["products"] == ["wgmma" if has_wgmma else "mma"] * multiplies, kernel
    assert len(set(found["counts"][-5:])) == 1


@pytest.mark.slow
def test_without_wgmma_all_compiles_under_another_fingerprint():
    found = compile_all(90, "bfloat16", DISABLE_MMA_V3="1")
    assert {name for kernel in found["kernels"] for name in kernel["products"]} == {"mma"}
    assert found["toolchain"]["switches"] == [["DISABLE_MMA_V3", "true"]]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs a CUDA toolkit's ptxas on PATH")
def test_with_another_assembler_all_compiles_under_its_version():
    ptxas = shutil.which("ptxas")
    found = compile_all(90, "bfloat16", TRITON_PTXAS_PATH=ptxas, TRITON_PTXAS_BLACKWELL_PATH=ptxas)
    build = subprocess.check_output([ptxas, "--version"], text=True).splitlines()[-1]
    assert found["toolchain"]["ptxas"].endswith(build)
