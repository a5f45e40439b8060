"""A result says why its prompt did not hit in full."""

from types import SimpleNamespace

from echoic import CacheMiss, SamplingParams
from echoic.cache.misses import EvictionLog
from echoic.cli.display import describe_reuse

from support.models import tokens

ONE = SamplingParams(max_tokens=1)


def miss(llm, prompt, params=ONE, **options):
    return llm.generate(prompt, params, **options).cache_miss


def test_new_and_diverged(llm):
    first = tokens(200)
    assert miss(llm, first) == CacheMiss("new", 0)
    assert miss(llm, first) is miss(llm, first[:77]) is None
    assert miss(llm, first + tokens(50, 1)) == CacheMiss("new", 200)
    for place in 1, 64, 77, 198:
        assert miss(llm, [*first[:place], 299, *first[place:]]) == CacheMiss("diverged", place)
    assert miss(llm, [299, *first]) == CacheMiss("new", 0)


def test_evicted_under_its_own_salt_alone(make_llm):
    llm, first = make_llm(kv_cache_config={"max_tokens": 256}), tokens(200)
    miss(llm, first, cache_salt="a")
    assert miss(llm, first[:40], cache_salt="b") == CacheMiss("new", 0)
    miss(llm, tokens(250, 1))
    assert miss(llm, first[:20], cache_salt="c") == CacheMiss("new", 0)
    assert miss(llm, first, cache_salt="a") == CacheMiss("evicted", 0)
    miss(llm, tokens(100, 2))
    output = llm.generate(first, ONE, cache_salt="a")
    assert output.cache_miss == CacheMiss("evicted", output.cached_tokens)
    assert 0 < output.cached_tokens < 199


def test_causes_that_lie_in_the_request_or_the_settings(llm, cold):
    miss(llm, tokens(99))
    assert miss(llm, tokens(99), ONE.replace(prompt_logprobs=0)) == CacheMiss("scoring", 0)
    assert miss(cold, tokens(99)) == CacheMiss("disabled", 0)


def test_old_evictions_are_forgotten(monkeypatch):
    monkeypatch.setattr("echoic.cache.misses._GENERATION", 50)
    log = EvictionLog()
    for number in range(200):
        log.add(SimpleNamespace(parent=None, digest=b"", tokens=(number,)))
    assert [n for n in range(200) if log.has(b"", (n,))] == list(range(100, 200))


def test_a_chat_quotes_the_text_that_changed(llm):
    for time in "09:41", "09:57":
        messages = [
            {"role": "system", "content": f"It is {time} now."},
            {"role": "user", "content": "Hi"},
        ]
        output = llm.chat(messages, ONE)
    assert "It is 09:' and '57 now." in describe_reuse(output, llm.tokenizer)


def test_only_the_tokens_that_were_evicted_count_as_such(make_llm):
    llm, first = make_llm(kv_cache_config={"max_tokens": 256}), tokens(30)
    for prompt in first, tokens(250, 1), first:
        miss(llm, prompt)
    assert miss(llm, [*first[:24], 299, *first[24:28]]) == CacheMiss("diverged", 24)
