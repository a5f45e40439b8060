"""Races llama.cpp behind an agent, on a model of Qwen3.5's shape with random weights."""

import argparse
import json
import random
import statistics
import sys
import time
from pathlib import Path

import openai
from serving import running
from stored_files import OUTPUT, PROMPT, THREADS, their_round

from echoic import LLM, SamplingParams
from echoic.cache.tree import common_length
from echoic.measure.speed import random_prompt

import peers
from report import cpu_name, judged, publish, table, timed

SYSTEM_TOKENS, CONVERSATIONS, TURNS, CALLS, REASONING_TOKENS = 3000, 4, 2, 2, 32
# What llama-server recomputes does not depend on the width, so its settings are tried on this.
NARROW = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4}
NARROW |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_attention_heads": 2}
LLAMA_CANDIDATES = [
    f"{slots} --ctx-checkpoints 64 --checkpoint-min-step 0"
    for slots in (
        "-np 1 -c 8192",
        "-np 4 -c 32768",
        "-np 4 -c 32768 -sps 0",
        "-np 4 -c 32768 -kvu -sps 0",
    )
]
_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOL = {"name": "search", "description": "Finds a passage.", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": TOOL}]
THINKING = {"enable_thinking": True}
# The converter gets the real vocabulary from llama.cpp's own copy.
_CONVERT = """
import json, sys, tempfile, torch, transformers
source, config, template, path = sys.argv[1:]
sys.path.insert(0, source)
import convert_hf_to_gguf as script

def set_vocab(self):
    fields = script.gguf.GGUFReader(f"{source}/models/ggml-vocab-qwen35.gguf").fields
    own = {key: field.contents() for key, field in fields.items() if key.startswith("tokenizer.")}
    spare = range(len(own["tokenizer.ggml.tokens"]), self.hparams["vocab_size"])
    own["tokenizer.ggml.tokens"] += [f"[PAD{n}]" for n in spare]
    own["tokenizer.ggml.token_type"] += [5] * len(spare)
    for key, value in (own | {"tokenizer.chat_template": template}).items():
        if key.endswith("_id"):
            self.gguf_writer.add_uint32(key, value)
        else:
            self.gguf_writer.add_key_value(key, value, script.gguf.GGUFValueType.get_type(value))

script.get_model_class("Qwen3_5ForCausalLM").set_vocab = set_vocab
torch.manual_seed(0)
config = transformers.AutoConfig.for_model(**json.loads(config))
with tempfile.TemporaryDirectory() as folder:
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    sys.argv[1:] = folder, "--no-mtp", "--outtype", path.split("-")[-1][:-5], "--outfile", path
    script.main()
"""


def random_model(folder, narrow=False, kind="q8_0"):
    path = peers.HOME / "models" / folder.name / f"random{'-narrow' * narrow}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        config = json.loads((folder / "config.json").read_text())["text_config"]
        config |= NARROW | {"layer_types": config["layer_types"][:4]} if narrow else {}
        given = json.dumps(config), (folder / "chat_template.jinja").read_text()
        partial = path.with_name(f"partial-{path.name}")
        peers.run(sys.executable, "-c", _CONVERT, peers.LLAMA_SOURCE, *given, partial)
        partial.rename(path)
    return path


def snapshot_cost(path, rounds):
    params, kept = SamplingParams(max_tokens=OUTPUT, ignore_eos=True), []
    with LLM(path) as llm, LLM(path, kv_cache_config={"enable_block_reuse": False}) as cold:
        for order in ((llm, cold), (cold, llm)) * rounds:
            prompt = random_prompt(llm, PROMPT)
            seconds = {own: timed(own.generate, prompt, params) for own in order}
            kept.append(seconds[cold] / seconds[llm])
    ratio = judged(statistics.median(kept), 0.95)
    return "speed on fresh prompts, over reuse off", "", "", ratio


def conversation(system, passage):
    """Yields each request's messages, and is sent its reasoning."""
    messages = [{"role": "system", "content": system}]
    for _ in range(TURNS):
        messages.append({"role": "user", "content": passage(60)})
        for number in range(CALLS):
            function = {"name": "search", "arguments": json.dumps({"query": passage(5)})}
            call = {"id": f"call_{number}", "type": "function", "function": function}
            reply = {"role": "assistant", "content": "", "reasoning_content": (yield messages)}
            messages.append(reply | {"tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": passage(200)})
        reply = {"role": "assistant", "reasoning_content": (yield messages)}
        messages.append(reply | {"content": passage(40)})


def ask(client, messages, digits):
    """Seconds to the first token, the reply, and the usage. Replies are digits, which are
    tokenized again as they were generated, as a real model's words mostly are."""
    started, first, text = time.perf_counter(), None, ""
    for chunk in client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=messages,
        tools=TOOLS,
        tool_choice="none",  # The calls are scripted.
        max_tokens=REASONING_TOKENS,
        temperature=0,
        logit_bias=dict.fromkeys(digits, 100),
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"chat_template_kwargs": THINKING},
    ):
        for delta in (choice.delta for choice in chunk.choices):
            text += getattr(delta, "reasoning_content", None) or delta.content or ""
        first = first or (time.perf_counter() - started if text else None)
    return first, text, chunk.usage


def agent(port, llm, text):
    """The tokens computed over the fewest possible, and the mean time to a first token."""
    numbers, words = random.Random(0), llm.tokenizer.encode(text[:200_000])

    def passage(tokens):
        return llm.tokenizer.decode(words[(at := numbers.randrange(len(words) // 2)) : at + tokens])

    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", timeout=3600)
    system, digits = passage(SYSTEM_TOKENS), llm.tokenizer.encode("0123456789", False)
    chats = [conversation(system, passage) for _ in range(CONVERSATIONS)]
    replies, seen, waits, computed, fewest = dict.fromkeys(chats), [[]], [], 0, 0
    for chat in chats * TURNS * (CALLS + 1):
        messages = chat.send(replies[chat])
        wait, replies[chat], usage = ask(client, messages, digits)
        rendered = llm.apply_chat_template(messages, tools=TOOLS, chat_template_kwargs=THINKING)
        prompt = llm.tokenizer.encode(rendered, False)
        if len(prompt) != usage.prompt_tokens:
            sys.exit(f"a server made {usage.prompt_tokens} tokens of a prompt of {len(prompt)}")
        fewest += len(prompt) - max(common_length(own, prompt) for own in seen)
        computed += len(prompt) - usage.prompt_tokens_details.cached_tokens
        seen.append(prompt + llm.tokenizer.encode(replies[chat], False)[:-1])
        waits.append(wait)
    return computed / fewest, statistics.mean(waits)


def agents(path, narrow, text, flash):
    def theirs(model, settings):
        command = peers.LLAMA_BIN / "llama-server", "-m", model, "-t", THREADS, "-tb", THREADS
        with running(*command, "-fa", flash, "--cache-ram", -1, *settings.split()) as port:
            print(settings, result := agent(port, llm, text), file=sys.stderr, flush=True)
            return result

    with LLM(narrow) as llm:
        best = min(LLAMA_CANDIDATES, key=lambda settings: theirs(narrow, settings))
        their_tokens, their_wait = theirs(path, best)
        with running(sys.executable, "-m", "echoic", "serve", path) as port:
            tokens, wait = agent(port, llm, text)
    name = "agent: tokens computed, over the fewest possible"
    rows = [(name, judged(tokens, 1.1, most=True), f"{their_tokens:.2f}", "")]
    name = "agent: mean seconds to the first token"
    return [*rows, (name, f"{wait:.2f}", f"{their_wait:.2f}", judged(their_wait / wait, 2))], best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with its config and chat template")
    parser.add_argument("--text", type=Path, required=True, help="prose, of 10,000 tokens or more")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    args = parser.parse_args()
    peers.install_llama_cpp(["llama-batched-bench", "llama-server"])
    path, narrow = random_model(args.model), random_model(args.model, narrow=True)
    row = snapshot_cost(path, args.rounds)
    flash = max(("on", "off") * args.rounds, key=lambda setting: their_round(path, setting))
    more, best = agents(path, narrow, args.text.read_text(), flash)
    head = f"{cpu_name()}, {THREADS} threads. `llama-server -fa {flash} --cache-ram -1 {best}`."
    text = table([("", "echoic", "llama.cpp", "ratio"), row, *more])
    publish("hybrids", f"{head}\n\n{text}", args.write)


if __name__ == "__main__":
    main()
