from echoic.engine.scheduling.sequence import Sequence
from echoic.engine.scheduling.token_budget import TokenBudget


def decoding():
    return Sequence([1], final_length=9, logits_from=1, computed=1)


def test_a_step_is_short_while_others_decode():
    token_budget = TokenBudget(None, tokens_per_second=1000, most=1024)
    token_budget.record(tokens=400, prompt_tokens=400, seconds=4)
    assert token_budget.budget([decoding()]) == 40
    assert token_budget.budget([]) == 200


def test_a_prompt_that_has_had_company_keeps_its_steps_short():
    token_budget = TokenBudget(None, tokens_per_second=200, most=1024)
    first, second, third = (Sequence([1] * 9, final_length=9, logits_from=8) for _ in range(3))
    first.number, second.number, third.number, second.computed = 1, 2, 3, 9
    steps = [first], [first, second], [first], [third]
    assert list(map(token_budget.budget, steps)) == [400, 80, 80, 400]


def test_decoding_never_takes_the_whole_budget():
    assert TokenBudget(None, 1, 1024).budget([decoding()] * 100) > 100


def test_the_users_budget_is_fixed():
    assert TokenBudget(3, 1000, 1024).budget([decoding()]) == 3
