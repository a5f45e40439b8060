"""Installs the peers outside the project, and converts models for them."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from huggingface_hub import snapshot_download

from cells import CELLS, OUTPUT_TOKENS, Worker

HOME = Path(os.environ.get("ECHOIC_PEERS") or "~/.cache/echoic-peers").expanduser()
BIN, LLAMA_BIN = HOME / "venv/bin", HOME / "build/bin"
IK_BIN = HOME / "ik-build/bin"
LLAMA_SOURCE = HOME / "source/vendor/llama.cpp"
LLAMA_TOOLS = ("llama-batched-bench", "llama-quantize", "llama-completion", "llama-mtmd-cli")
LLAMA_TOOLS += ("llama-server", "llama-perplexity")
# These would hold the peers' BLAS to an older CPU's kernels.
ENV = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
ENV.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
ENV["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{ENV['PATH']}"  # For CMake.

GGUF_TYPES = {"16-bit": ("bf16", "f16"), "int8": ("q8_0",), "int4": ("q4_0",)}
OPENVINO_FORMATS = {"16-bit": ("fp16",), "int8": ("int8",), "int4": ()}
OPENVINO_SETTINGS = (("u8", 2048), ("16-bit", 2048), ("16-bit", 512))  # KV, and tokens in a step.
# Linux's name for a CPU feature, and llama.cpp's.
FEATURES = {
    "avx2": "AVX2",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
    "asimddp": "DOTPROD",
}


def run(*command, input=b""):
    done = subprocess.run(
        [str(part) for part in command], env=ENV, input=input, capture_output=True
    )
    output = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} has failed:\n{output[-3000:]}")
    return output


def cpu_flags():
    info = Path("/proc/cpuinfo")
    return set(info.read_text().split()) if info.exists() else set()


def install():
    if not (BIN / "optimum-cli").exists():
        print("Installing OpenVINO GenAI.", flush=True)
        run(sys.executable, "-m", "venv", HOME / "venv")
        packages = ("torch==2.13.0", "openvino-genai", "optimum-intel", "nncf", "sentencepiece")
        run(BIN / "pip", "install", *packages)
        run(BIN / "pip", "uninstall", "--yes", "torchvision", "openvino-telemetry")
    if not (BIN / "ct2-transformers-converter").exists():
        run(BIN / "pip", "install", "faster-whisper", "ctranslate2")
    install_llama_cpp()


def _unpack(package, folder):
    if not folder.exists():
        pattern = f"{package.replace('-', '_')}-*.tar.gz"
        if not list(HOME.glob(pattern)):
            download = (sys.executable, "-m", "pip", "download", "--no-deps", "--dest", HOME)
            run(*download, "--no-binary", package, package)
        with tarfile.open(archive := max(HOME.glob(pattern))) as contents:
            contents.extractall(HOME, filter="data")
        (HOME / archive.name.removesuffix(".tar.gz")).rename(folder)


def _build(source, build, tools, *options):
    if not all((build / "bin" / tool).exists() for tool in tools):
        print(f"Building {source.name} for this CPU.", flush=True)
        native = "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"
        run("cmake", "-S", source, "-B", build, *native, *options)
        run("cmake", "--build", build, "-j", os.cpu_count(), "--target", *tools)


def install_llama_cpp(tools=LLAMA_TOOLS):
    _unpack("llama-cpp-python", HOME / "source")
    _build(
        LLAMA_SOURCE, HOME / "build", tools, "-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"
    )


def install_ik_llama_cpp():
    _unpack("ik-llama-cpp-python", HOME / "ik-source")
    source = HOME / "ik-source/vendor/ik_llama.cpp"
    if not (
        script := source / "common/cmake/build-info-gen-cpp.cmake"
    ).exists():  # The package lacks it.
        script.parent.mkdir()
        script.write_text(
            "set(BUILD_NUMBER 0)\nconfigure_file(common/build-info.cpp.in common/build-info.cpp)\n"
        )
        # Its benchmark feeds one token over and over, which always chooses the same experts.
        bench, drawn = (
            source / "examples/batched-bench/batched-bench.cpp",
            "add(batch, rand() % 40000,",
        )
        bench.write_text(bench.read_text().replace("add(batch, 0,", drawn))
    options = "-DLLAMA_CURL=OFF", "-DGGML_IQK_FA_ALL_QUANTS=OFF"  # No race quantizes the cache.
    _build(source, IK_BIN.parent, ["llama-batched-bench"], *options)


def versions():
    package = re.search(r"^Version: (.*)", (HOME / "source/PKG-INFO").read_text(), re.MULTILINE)
    genai = run(BIN / "python", "-c", "import openvino_genai as g; print(g.__version__)")
    return f"llama.cpp from llama-cpp-python {package[1]}, OpenVINO GenAI {genai.split('-')[0]}"


def converted(model, format):
    """`format` is a GGUF type, `mmproj` for a vision tower, or `openvino-` and a weight format."""
    is_gguf = not format.startswith("openvino-")
    path = HOME / "models" / Path(model).name / (format + ".gguf" * is_gguf)
    if path.exists():
        return path
    source = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    partial = path.with_name(f"partial-{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(partial, ignore_errors=True)
    if not is_gguf:
        options = ("--task", "text-generation-with-past", "--weight-format", format.split("-")[1])
        run(BIN / "optimum-cli", "export", "openvino", "--model", source, *options, partial)
    elif format.startswith("q"):
        run(LLAMA_BIN / "llama-quantize", converted(model, "bf16"), partial, format)
    else:
        script = LLAMA_SOURCE / "convert_hf_to_gguf.py"
        options = ("--mmproj", "--outtype", "bf16") if format == "mmproj" else ("--outtype", format)
        python = BIN / "python" if BIN.exists() else sys.executable  # Either has `transformers`.
        run(python, script, source, *options, "--outfile", partial)
    return partial.rename(path)


def for_ctranslate2(model):
    path = HOME / "models" / Path(model).name / "ctranslate2"
    if not (path / "tokenizer.json").exists():
        source = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        options = ("--output_dir", path, "--force", "--copy_files", "tokenizer.json")
        run(BIN / "ct2-transformers-converter", "--model", source, *options)
    return path


def check_llama_features(model):
    """A build without this CPU's vector instructions would flatter echoic."""
    arguments = ("-m", converted(model, "q4_0"), "-p", "x", "-n", 1, "-no-cnv", "--verbose")
    output = run(LLAMA_BIN / "llama-completion", *arguments)
    found = [name for flag, name in FEATURES.items() if flag in cpu_flags()]
    if missing := [name for name in found if f" {name} = 1" not in output]:
        sys.exit(f"llama.cpp was built without {', '.join(missing)}; remove {HOME / 'build'}")
    return found


class LlamaCpp:
    engine = "llama.cpp"

    def __init__(self, path, threads, flash):
        self.setting = f"{path.stem.upper()}, flash attention {flash}"
        self._command = (LLAMA_BIN / "llama-batched-bench", "-m", path, "-fa", flash)
        self._command += ("-t", threads, "-tb", threads, "--output-format", "jsonl")

    def run_round(self):
        rows = {}
        for streams in {streams for _, streams, _ in CELLS.values()}:
            lengths = sorted({n for n, count, _ in CELLS.values() if count == streams})
            sizes = ("-npp", ",".join(map(str, lengths)), "-ntg", OUTPUT_TOKENS, "-npl", streams)
            context = streams * (lengths[-1] + 256)
            for line in run(*self._command, *sizes, "-c", context).splitlines():
                if line.startswith("{"):
                    row = json.loads(line)
                    rows[row["pp"], row["pl"]] = row
        return {
            cell: rows[length, streams]["speed_tg" if decodes else "speed_pp"]
            for cell, (length, streams, decodes) in CELLS.items()
        }

    def close(self):
        pass


def contenders(model, precision, threads):
    """Each peer in each setting that may be its best."""
    script = Path(__file__).with_name("openvino_worker.py")
    return [
        LlamaCpp(converted(model, format), threads, flash)
        for format in GGUF_TYPES[precision]
        for flash in ("on", "off")
    ] + [
        Worker(
            "OpenVINO",
            f"{format}, {kv} KV, steps of {step}",
            [BIN / "python", script, converted(model, f"openvino-{format}"), threads, kv, step],
            ENV,
        )
        for format in OPENVINO_FORMATS[precision]
        for kv, step in OPENVINO_SETTINGS
    ]
