"""Times SmolVLM's first token about a picture, beside `transformers` and llama.cpp."""

import argparse
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from echoic import LLM, SamplingParams

import peers
from report import cpu_name, judged, publish, table, timed

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ("What is in this picture?", "Which colours stand out?")
CASES = {"one tile": {"do_image_splitting": False}, "tiled": {}}
TARGETS = {None: 1.2, "int8": 1.8}
SECOND_QUESTION_TARGET = 20


def conversation(path, question):
    parts = [{"type": "image", "path": str(path)}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def ask_echoic(llm, path, options):
    """Seconds for a cold question, and for another about the same picture."""
    llm.reset_prefix_cache()
    params = SamplingParams(max_tokens=1)
    return [
        timed(llm.chat, conversation(path, q), params, mm_processor_kwargs=options)
        for q in QUESTIONS
    ]


@torch.inference_mode()
def ask_transformers(model, processor, path, options):
    text = processor.apply_chat_template(
        conversation(path, QUESTIONS[0]), add_generation_prompt=True
    )
    inputs = processor(text=text, images=[Image.open(path)], return_tensors="pt", **options)
    model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)


def ask_llama_cpp(path, threads, flash):
    """Its command has no timer for this, so a run without the picture is taken off."""
    command = (peers.LLAMA_BIN / "llama-mtmd-cli", "-m", peers.converted(MODEL, "bf16"))
    command += ("--mmproj", peers.converted(MODEL, "mmproj"), "-t", threads, "-n", 1, "-fa", flash)
    return timed(peers.run, *command, "-p", QUESTIONS[0], "--image", path) - timed(
        peers.run, *command, input=b"/exit\n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    args = parser.parse_args()

    peers.install()
    llms = {quantization: LLM(MODEL, quantization=quantization) for quantization in TARGETS}
    torch.set_num_threads(threads := llms[None].num_threads)
    processor = AutoProcessor.from_pretrained(MODEL)
    models = [
        AutoModelForImageTextToText.from_pretrained(MODEL, dtype=d)
        for d in (torch.float32, torch.bfloat16)
    ]
    rows = [
        (
            "",
            "weights",
            "echoic",
            "transformers fp32",
            "bf16",
            "ratio",
            "second question",
            "times sooner",
        )
    ]
    for case, options in CASES.items():
        rounds = [
            (
                *(
                    timed(ask_transformers, model, processor, args.picture, options)
                    for model in models
                ),
                *(
                    seconds
                    for llm in llms.values()
                    for seconds in ask_echoic(llm, args.picture, options)
                ),
            )
            for _ in range(args.rounds)
        ]
        fp32, bf16, *own = map(min, zip(*rounds, strict=True))
        for (quantization, target), cold, warm in zip(
            TARGETS.items(), own[::2], own[1::2], strict=True
        ):
            times = [f"{seconds:.2f}" for seconds in (cold, fp32, bf16)]
            ratios = (
                judged(min(fp32, bf16) / cold, target),
                judged(cold / warm, SECOND_QUESTION_TARGET),
            )
            rows.append(
                (case, quantization or "16-bit", *times, ratios[0], f"{warm:.3f}", ratios[1])
            )
    llama = min(ask_llama_cpp(args.picture, threads, flash) for flash in ("on", "off"))
    note = f"llama.cpp, tiled and in BF16, takes {llama:.1f} s at its better setting."
    publish(
        "pictures",
        f"{Path(MODEL).name} on {cpu_name()}.\n\n{table(rows, labels=2)}\n\n{note}",
        args.write,
    )


if __name__ == "__main__":
    main()
