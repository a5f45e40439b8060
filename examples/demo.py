"""Two questions about one page of text. The second finds the page in the cache."""

import sys
import time
from pathlib import Path

import numpy as np

from echoic import LLM, EchoicError, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PAGE = Path(__file__).with_name("tides.txt").read_text()
QUESTIONS = ("What causes the tides?", "When do the worst coastal floods come?")
PARAMS = SamplingParams(max_tokens=100, return_generation_logits=True)


def conversation(question):
    return [{"role": "user", "content": f"{PAGE}\n{question}"}]


def ask(llm, question):
    """Streams the answer. Returns it, the seconds to its first token, and its tokens a second."""
    print(f"\n> {question}")
    started, arrivals = time.perf_counter(), []
    reply = llm.chat(conversation(question), PARAMS, streaming=True)
    for update in reply:
        arrivals.append(time.perf_counter())
        print(update.outputs[0].text_diff, end="", flush=True)
    print()
    rate = (len(arrivals) - 1) / (arrivals[-1] - arrivals[0]) if len(arrivals) > 1 else 0
    return reply, arrivals[0] - started, rate


def main(model=MODEL):
    with LLM(model) as llm:
        print(f"{model}, on {llm.num_threads} threads with the {llm.kernels} kernels")
        results = [ask(llm, question) for question in QUESTIONS]
        llm.reset_prefix_cache()
        cold = llm.chat(conversation(QUESTIONS[1]), PARAMS)

    print(f"\n{'':10}{'prompt tokens':>15}{'cached':>9}{'first token':>14}{'tokens/s':>11}")
    for number, (reply, wait, rate) in enumerate(results, 1):
        counts = f"{len(reply.prompt_token_ids):15}{reply.cached_tokens:9}"
        print(f"question {number}{counts}{wait * 1000:11.0f} ms{rate:11.1f}")
    logits = results[1][0].outputs[0].generation_logits
    equal = cold.cached_tokens == 0 and np.array_equal(logits, cold.outputs[0].generation_logits)
    verdict = "equal a cold run's, bit for bit" if equal else "DIFFER from a cold run's"
    print(f"\nThe second answer's {logits.size:,} logits {verdict}.")
    return 0 if equal else 1


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except EchoicError as error:
        sys.exit(f"error: {error}")
