from echoic.engine.scheduling.sequence import Sequence
from echoic.engine.scheduling.token_budget import TokenBudget


def decoding():
    return Sequence([1], final_length=9, logits_from=1, computed=1)


def test_a_step_is_short_while_others_decode_and_just_after(monkeypatch):
    token_budget = TokenBudget(None, tokens_per_second=1000, most=1024)
    token_budget.record(tokens=800, prompt_tokens=800, seconds=4)
    steps = (0, [], 400), (1, [decoding()], 80), (2, [], 80), (4, [], 400)
    for now, running, tokens in steps:
        monkeypatch.setattr(f"{TokenBudget.__module__}.monotonic", lambda now=now: now)
        assert token_budget.budget(running) == tokens


def test_decoding_never_takes_the_whole_budget():
    assert TokenBudget(None, 1, 1024).budget([decoding()] * 100) > 100


def test_the_users_budget_is_fixed():
    assert TokenBudget(3, 1000, 1024).budget([decoding()]) == 3
