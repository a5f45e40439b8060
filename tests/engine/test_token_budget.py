from echoic.engine.scheduling.sequence import Sequence
from echoic.engine.scheduling.token_budget import TokenBudget


def decoding():
    return Sequence([1], final_length=9, logits_from=1, computed=1)


def test_a_step_is_half_a_second_while_others_decode():
    token_budget = TokenBudget(None, tokens_per_second=1000, most=1024)
    token_budget.record(tokens=400, prompt_tokens=400, seconds=4)
    assert token_budget.budget([decoding()]) == 50
    assert token_budget.budget([]) == 200


def test_decoding_never_takes_the_whole_budget():
    assert TokenBudget(None, 1, 1024).budget([decoding()] * 100) > 100


def test_the_users_budget_is_fixed():
    assert TokenBudget(3, 1000, 1024).budget([decoding()]) == 3
