"""Times speculation and structured output, each beside plain decoding."""

import argparse
from functools import partial
from statistics import median

from echoic import LLM, AutoDecodingConfig, DraftTargetDecodingConfig, SamplingParams

from cells import MODELS
from report import cpu_name, judged, publish, table, timed

ROUNDS, LARGEST = 3, "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CODE = '''def summarize(orders, tax_rate):
    """Returns the totals of a list of orders, for each customer."""
    totals = {}
    for order in orders:
        if order.get("cancelled"):
            continue
        price = sum(item["price"] * item["count"] for item in order["items"])
        if order.get("coupon"):
            price = price * (1 - order["coupon"]["discount"])
        customer = order["customer"].strip().lower()
        totals[customer] = totals.get(customer, 0) + price * (1 + tax_rate)
    ranking = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [{"customer": name, "total": round(total, 2)} for name, total in ranking]
'''
EDIT = (
    f"Rename the variable `totals` to `sums`, and give the whole function.\n\n```python\n{CODE}```"
)
TOPICS = (
    "tides volcanoes bees vaccines inflation chess glaciers jazz "
    "rainbows bridges sleep bread comets maps clocks languages"
)
FRESH = [f"Write an engaging essay about {topic}." for topic in TOPICS.split()]
TASKS = {  # The questions, and the target for automatic speculation.
    "editing code": ([EDIT], 3),
    "fresh text": (FRESH[:1], 0.97),
    "fresh text, 16 streams": (FRESH, 0.97),
}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "life": {"type": "string"},
    },
    "required": ["name", "age", "life"],
    "additionalProperties": False,
}


def ask(llm, questions, params):
    chats = [[{"role": "user", "content": question}] for question in questions]
    return [output.outputs[0] for output in llm.chat(chats, params, use_tqdm=False)]


def decoding_seconds(llm, questions, params):
    """With the prompts cached, and no earlier reply left to guess from."""
    llm.reset_prefix_cache()
    ask(llm, questions, SamplingParams(max_tokens=0))
    llm.get_stats()
    return timed(ask, llm, questions, params)


def speculation_rows(model, name, config, quantization=None):
    """The two engines take turns, and the ratio is the median of their pairs."""
    params, opened = SamplingParams(max_tokens=160), partial(LLM, model, quantization=quantization)
    with opened() as plain, opened(speculative_config=config) as guessing:
        for task, (questions, target) in TASKS.items():
            replies = ask(plain, questions, params)
            assert ask(guessing, questions, params) == replies
            rounds = [
                [decoding_seconds(llm, questions, params) for llm in (plain, guessing)]
                for _ in range(ROUNDS)
            ]
            steps = [step["specDecodingStats"] for step in guessing.get_stats()]
            right, made = (
                sum(s[key] for s in steps) for key in ("numAcceptedTokens", "numDraftTokens")
            )
            count, gain = sum(reply.length for reply in replies), median(a / b for a, b in rounds)
            ratio = judged(gain, target) if name == "automatic" else f"{gain:.2f}"
            rates = (f"{count / median(own):,.0f}" for own in zip(*rounds, strict=True))
            label = f"{model.split('-')[1]}, {quantization or 'bf16'}"
            yield label, name, task, *rates, f"{right} of {made}", ratio


def schema_rows():
    """Over the steps in which every stream still runs."""
    with LLM(MODELS[0]) as llm:

        def step_ms(streams, schema):
            guide = {"guided_decoding": {"json": schema}} if schema else {"ignore_eos": True}
            questions = [f"Invent a long life story about {t}, in JSON." for t in TOPICS.split()]
            llm.get_stats()
            ask(llm, questions[:streams], SamplingParams(max_tokens=48, **guide))
            steps = [
                step["iterLatencyMS"]
                for step in llm.get_stats()
                if step["inflightBatchingStats"]["numGenRequests"] == streams
            ]
            return sum(steps) / len(steps)

        for streams in (1, 16):
            rounds = [[step_ms(streams, s) for s in (None, PERSON)] for _ in range(3 * ROUNDS)]
            plain, guided = map(min, zip(*rounds, strict=True))
            cost = judged(guided / plain - 1, 0.1, most=True, unit=".1%")
            yield f"a batch of {streams}", f"{plain:.2f}", f"{guided:.2f}", cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    args = parser.parse_args()
    small, large = MODELS
    rows = [
        ("model", "drafter", "task", "plain", "speculating", "guesses right", "ratio"),
        *speculation_rows(small, "automatic", AutoDecodingConfig()),
        *speculation_rows(LARGEST, "automatic", AutoDecodingConfig(), "int8"),
        *speculation_rows(large, "135M", DraftTargetDecodingConfig(speculative_model=small)),
    ]
    schema = [("", "ms a step", "with a JSON schema", "cost"), *schema_rows()]
    publish(
        "decoding", f"On {cpu_name()}.\n\n{table(rows, labels=3)}\n\n{table(schema)}", args.write
    )


if __name__ == "__main__":
    main()
