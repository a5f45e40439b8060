"""Kernel sets and processors that this machine lacks."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.emulated

ROOT = Path(__file__).parents[2]
ARM = (
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_EXE_LINKER_FLAGS=-static",
)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 build")


def need(program):
    return shutil.which(program) or pytest.skip(f"needs {program}")


def build(compiler, *options):
    folder = ROOT / "build" / f"check-{compiler}"
    settings = ("-DECHOIC_CHECK=ON", f"-DCMAKE_CXX_COMPILER={need(compiler)}", *options)
    subprocess.run([need("cmake"), "-S", ROOT, "-B", folder, "-G", "Ninja", *settings], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / "check_sets"


def digests(*command):
    return dict(line.split() for line in subprocess.check_output(command, text=True).splitlines())


@pytest.fixture(scope="module")
def native():
    """Built with clang, since the package usually is with gcc."""
    return digests(build("clang++"), "--wide")


def test_all_sets_and_the_16_lane_build_agree(native):
    assert {"portable", "wide"} <= set(native)
    assert len(set(native.values())) == 1


@on_x86
@pytest.mark.parametrize(
    ("cpu", "sets"), [("max", ["neon", "portable"]), ("cortex-a53", ["portable"])]
)
def test_arm_gives_the_same_bits(native, cpu, sets):
    found = digests(need("qemu-aarch64"), "-cpu", cpu, build("aarch64-linux-gnu-g++", *ARM))
    assert found == dict.fromkeys(sets, native["portable"])


@on_x86
@pytest.mark.parametrize(("cpu", "kernels"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_the_installed_package_runs_on_older_processors(tmp_path, monkeypatch, cpu, kernels):
    """Known fault: a release that dies of an illegal instruction."""
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # It would override numpy's own choice.
    script = (
        "import pathlib, sys; from support.dummy import dummy_llm, output_digest\n"
        "for quantization in (None, 'int8', 'int4'):\n"
        "    llm = dummy_llm(pathlib.Path(sys.argv[1]), quantization=quantization)\n"
        "    print(quantization, output_digest(llm))\n"
        "print('kernels', llm.kernels)"
    )
    python = (
        sys.executable,
        "-c",
        f"import sys; sys.path[:0] = [{str(ROOT / 'tests')!r}]; {script}",
        tmp_path,
    )
    assert digests(need("qemu-x86_64"), "-cpu", cpu, *python) == digests(*python) | {
        "kernels": kernels
    }
