"""What a model with a state recomputes, with default settings, and that no bit changes by it."""

import json
import re

import pytest

from echoic import LLM, ConfigError, DraftTargetDecodingConfig, KvCacheRetentionConfig
from echoic.cache.tree import common_length
from echoic.engine.decoding import speculation

from support.commands import echoic
from support.data import data_file
from support.families import family_model
from support.models import END_OF_TURN, edit_json, save_tokenizer, tokens
from support.runs import assert_all_cold, assert_same, exact, forcing, per_step
from support.tiers import Mirror, mirror_of

BLOCK = 32
SYSTEM = {"role": "system", "content": "Answer in few words, and cite what you have read. " * 9}
QUESTION = {"role": "user", "content": "What is in the second drawer, and who put it there? " * 3}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "look", "arguments": {"place": "drawer"}}}
_SPECIAL = "<|im_start|>", "<|im_end|>", "<think>", "</think>"
_PREEMPTING = {"scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"}}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its state takes as much room as some thousand positions, as real ones do."""
    folder = tmp_path_factory.mktemp("hybrid")
    sizes = {"linear_key_head_dim": 48, "max_position_embeddings": 8192}
    family_model("qwen3_5", **sizes).bfloat16().save_pretrained(folder)
    save_tokenizer(folder, extra=_SPECIAL)
    edit_json(folder / "generation_config.json", eos_token_id=[257, 258, 260])
    return folder


class Client:
    """Checks each answer against a cold run, and counts what it recomputed of earlier requests."""

    def __init__(self, llm, cold):
        self.llm, self._cold, self._seen = llm, cold, [[]]

    def send(self, prompt, params=None):
        self.output = self.llm.generate(prompt, params or exact(max_tokens=40))
        if params is None:
            assert_all_cold(self._cold, [self.output], exact(max_tokens=40))
        shared = max(common_length(own, prompt) for own in self._seen)
        self._seen.append(prompt + self.output.outputs[0].token_ids[:-1])
        return min(shared, len(prompt) - 1) - self.output.cached_tokens

    def chat(self, messages, reply=None, **options):
        text = self.llm.apply_chat_template(messages, **options)
        prompt, said = (self.llm.tokenizer.encode(own, False) for own in (text, reply or ""))
        return self.send(prompt, forcing(said) if reply else None)


@pytest.fixture
def client(llm, cold):
    return Client(llm, cold)


@pytest.mark.parametrize("length", [9 * BLOCK - 1, 9 * BLOCK, 9 * BLOCK + 1])
def test_the_same_prompt_and_what_follows_its_reply(client, length):
    client.send(prompt := tokens(length))
    assert client.send(prompt) < BLOCK
    for turn in range(3):
        prompt = prompt + client.output.outputs[0].token_ids + tokens(50, turn)
        assert client.send(prompt) < BLOCK


@pytest.mark.parametrize("padding", [0, 11, 23])
def test_a_new_chat_and_an_edited_message(client, padding):
    system = {"role": "system", "content": SYSTEM["content"] + "." * padding}
    client.chat([system, QUESTION])
    assert client.chat([system, {"role": "user", "content": "Name a colour."}]) < BLOCK
    turns = [system, QUESTION, {"role": "assistant", "content": "A key. " * 30}]
    client.chat([*turns, QUESTION])
    edited = {"role": "user", "content": QUESTION["content"][:90] + "and why?"}
    assert client.chat([*turns, edited]) < BLOCK + len("user: ") + 90


@pytest.mark.parametrize("padding", [0, 7, 15, 24])
def test_qwens_template_which_drops_the_reasoning(client, padding):
    template = data_file("configs-2026/Qwen3.5-0.8B/chat_template.jinja").read_text()
    options = {"chat_template": template, "chat_template_kwargs": {"enable_thinking": True}}
    options["tools"], thought = TOOLS, "It may be a key. " * 6 + "Look."
    called = "<tool_call>\n<function=look>\n<parameter=place>\ndrawer\n</parameter>\n</function>\n"
    messages = [SYSTEM]
    for _ in range(2):
        messages.append({"role": "user", "content": QUESTION["content"] + "?" * padding})
        for _ in range(2):
            reply = f"{thought}\n</think>\n\n{called}</tool_call><|im_end|>"
            assert client.chat(messages, reply, **options) < BLOCK
            messages.append({"role": "assistant", "reasoning_content": thought, "content": ""})
            messages[-1]["tool_calls"] = [CALL]
            messages.append({"role": "tool", "content": "A key, a coin and a letter. " * 5})
        assert client.chat(messages, **options) < BLOCK
        messages.append({"role": "assistant", "reasoning_content": thought, "content": "A key."})
    assert client.chat([SYSTEM, {"role": "user", "content": "Hello"}], **options) < BLOCK
    assert client.output.cached_tokens > len(SYSTEM["content"])


def test_a_long_tool_loop_keeps_its_start_and_evicts_no_one(make_llm, cold):
    """Its template drops all that follows the question once there is another."""
    client = Client(make_llm(kv_cache_config={"max_tokens": pool_for(cold, 10, 6000)}), cold)
    client.send(idle := tokens(200, 99))
    question = prompt = [*tokens(200), END_OF_TURN, *tokens(90, 1), END_OF_TURN, *tokens(9, 2)]
    for step in range(25):
        reply = [*tokens(50, step + 3), END_OF_TURN]
        assert client.send(prompt, forcing(reply)) < BLOCK
        prompt = [*prompt, *reply, *tokens(70, step), END_OF_TURN, *tokens(9, 2)]
    assert client.send(question + tokens(30, 98)) < BLOCK
    assert client.send(idle) < BLOCK


@pytest.mark.parametrize("length", range(160, 192, 5))
def test_a_reply_that_comes_back_without_its_end(client, length):
    client.send(tokens(20), forcing(reply := tokens(length, 1)))
    assert client.send([*tokens(20), *reply, 298]) < BLOCK
    assert client.send([*tokens(20), *reply[:-13], 299]) < BLOCK


def test_raw_prompts_with_a_shared_start(client):
    lost = [client.send(tokens(300) + tokens(150, seed)) for seed in range(1, 5)]
    assert lost[1] > BLOCK > max(lost[2:])


@pytest.mark.parametrize("length", [289, 304, 319])
@pytest.mark.parametrize("rewritten", [1, 6, 16])
def test_a_raw_prompt_whose_end_was_rewritten(client, length, rewritten):
    client.send(tokens(length))
    assert client.send(tokens(length - rewritten) + [299] * 20) <= 64


def test_an_edit_anywhere_in_a_long_text(client):
    layout = client.llm._info.layout
    state, block = 4 * layout.state_offset(4), layout.pages_per_full_block * layout.page_bytes
    assert 10 < state / block <= layout.snapshot_interval <= 2 * state / block
    interval = layout.snapshot_interval * BLOCK
    client.send(text := tokens(3 * interval))
    for place in (3 * interval - 99, 2 * interval, 2 * interval - 1, interval + 7):
        assert client.send([*text[:place], 299, 298]) == place % interval


def test_after_a_restart_with_a_disk_cache(make_llm, cold, tmp_path):
    client, messages = Client(None, cold), [SYSTEM, QUESTION]

    def after_a_restart(send):
        with make_llm(kv_cache_config={"disk_cache_path": tmp_path}) as client.llm:
            return send()

    after_a_restart(lambda: client.chat(messages))
    assert after_a_restart(lambda: client.chat(messages)) < BLOCK
    following = client.output.prompt_token_ids + client.output.outputs[0].token_ids + tokens(9)
    assert after_a_restart(lambda: client.send(following)) < BLOCK
    assert after_a_restart(lambda: client.chat([SYSTEM, {"role": "user", "content": "?"}])) < BLOCK


@pytest.mark.torch
@pytest.mark.slow
def test_a_state_returns_from_the_host(make_llm):
    pool = {"tokens_per_block": 16, "max_tokens": 48, "host_cache_size": 10**7}
    llm, params = make_llm(backend="torch", kv_cache_config=pool), exact(max_tokens=2)
    first, _, again = (llm.generate(tokens(40, seed), params) for seed in (0, 1, 0))
    assert again.cached_tokens == 32
    assert_same(again, first)


def pool_for(llm, requests, positions):
    """`max_tokens` for so many requests' states, and these positions."""
    return 2 * (requests - 1) * llm._info.layout.snapshot_interval * BLOCK + positions


def test_a_preempted_request_resumes_within_a_block(make_llm, cold):
    llm = make_llm(kv_cache_config={"max_tokens": pool_for(cold, 2, 320)}, **_PREEMPTING)
    outputs = llm.generate([tokens(100, 0), tokens(100, 1)], params := exact(max_tokens=150))
    steps = llm.get_stats()
    assert sum(per_step(steps, "numPausedRequests")) == 1
    assert sum(per_step(steps, "numCtxTokens")) <= 200 + BLOCK
    assert_all_cold(cold, outputs, params)


@pytest.mark.parametrize("settings", [{}, _PREEMPTING])
@pytest.mark.parametrize("requests", [1, 2])
def test_a_tight_pool_ends_every_request_and_leaks_nothing(make_llm, cold, settings, requests):
    llm = make_llm(kv_cache_config={"max_tokens": pool_for(cold, requests, 160)}, **settings)
    params = exact(max_tokens=60, n=2, temperature=1, seed=0)
    outputs = llm.generate([tokens(40) + tokens(9 * n, n) for n in range(6)], params)
    assert_all_cold(cold, outputs, params)
    assert llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"] == 0


@pytest.mark.parametrize("requests", [None, 3])
def test_beams(make_llm, cold, requests):
    llm = make_llm(kv_cache_config={"max_tokens": requests and pool_for(cold, requests, 200)})
    params = exact(max_tokens=40, n=4, use_beam_search=True)
    output = llm.generate(tokens(50), params)
    assert_all_cold(cold, [output], params)
    for beam in output.outputs:
        scoring = exact(max_tokens=0, return_context_logits=True)
        alone = cold.generate(tokens(50) + beam.token_ids, scoring).context_logits
        assert (alone[49:-1] == beam.generation_logits).all()
    assert llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"] == 0


def test_choices_share_their_prompt(llm, cold):
    output = llm.generate(tokens(300), params := exact(n=4, temperature=1, seed=0))
    assert sum(per_step(llm.get_stats(), "numCtxTokens")) <= 300 + 3 * BLOCK
    assert_all_cold(cold, [output], params)


def test_a_hybrid_guesses_its_own_samples(make_llm, tiny, cold, monkeypatch):
    monkeypatch.setattr(speculation.Speculator, "_least_chance", lambda self, streams: 0)
    llm = make_llm(speculative_config=DraftTargetDecodingConfig(speculative_model=tiny))
    output = llm.generate(tokens(70), params := exact(max_tokens=101, temperature=1, seed=0))
    assert output.decoding_iter == 21
    assert_all_cold(cold, [output], params)


def test_a_priority_keeps_a_snapshot(make_llm, cold):
    llm = make_llm(kv_cache_config={"max_tokens": pool_for(cold, 2, 400)})
    keep = KvCacheRetentionConfig([KvCacheRetentionConfig.TokenRangeRetentionConfig(0, 100, 90)])
    for config, hit in ((None, 0), (keep, 96)):
        llm.reset_prefix_cache()
        llm.generate(tokens(200), exact(), kv_cache_retention_config=config)
        for seed in range(1, 9):
            llm.generate(tokens(200, seed), exact())
        assert llm.generate([*tokens(100), 299], exact()).cached_tokens == hit


def test_events_tell_of_snapshots(make_llm, cold):
    pool = {"max_tokens": pool_for(cold, 3, 400), "event_buffer_max_size": 9999}
    llm, mirror = make_llm(kv_cache_config=pool), Mirror()
    llm.generate([tokens(99) + tokens(70, seed) for seed in range(9)], exact())
    mirror.apply(events := llm.get_kv_cache_events())
    assert {own["data"]["type"] for own in events if own["window_size"] == 0} >= {
        "stored",
        "removed",
    }
    assert mirror.blocks == mirror_of(llm._client._loop._engine.scheduler.cache.tree)


def test_a_pool_too_small_for_the_states_is_refused_with_the_numbers(tiny, cold):
    layout = cold._info.layout
    states = 2 * layout.state_pages * layout.page_bytes
    fraction = 0.9 * states * cold._info.pool_fraction / cold._info.page_count / layout.page_bytes
    with pytest.raises(ConfigError, match=f"one request's states of {states}"):
        LLM(tiny, device="cpu", kv_cache_config={"free_memory_fraction": fraction})


def test_sinks_are_refused_and_windows_work(make_llm):
    with pytest.raises(ConfigError, match="sink_token_length does not apply"):
        make_llm(kv_cache_config={"max_attention_window": [40], "sink_token_length": 2})
    window = {"max_attention_window": [40]}
    cold = make_llm(kv_cache_config=window | {"enable_block_reuse": False})
    client = Client(make_llm(kv_cache_config=window), cold)
    assert [client.send(tokens(200)) < BLOCK for _ in range(2)] == [True, True]


def test_the_commands(tiny):
    assert json.loads(echoic("bench", tiny, "--json").stdout)
    assert re.search("preempted.* [1-9]\\d* preemptions", echoic("verify", tiny).stdout)


def test_a_miss_names_the_snapshot(llm):
    llm.generate(tokens(900), {"max_tokens": 1})
    output = llm.generate(tokens(900)[:250], {"max_tokens": 1})
    assert output.cached_tokens < 224
    assert vars(output.cache_miss) == {"reason": "no_snapshot", "position": output.cached_tokens}
