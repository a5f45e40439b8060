"""Turns a step's logits into tokens and logprobs."""

import math
from collections.abc import Callable

from echoic.backends.base import Backend
from echoic.engine.decoding.logits_processors import Penalties
from echoic.engine.request import Choice
from echoic.errors import RequestError
from echoic.graph.batch import Logits, SampleParams, TokenLogprobs
from echoic.graph.weights import Floats
from echoic.outputs import Logprob, Logprobs


def score_prompt(
    backend: Backend, logits: Logits, choice: Choice, row: int, positions: range
) -> None:
    """Keeps what the request wants of the prompt positions whose logits start at `row`."""
    request = choice.request
    spec = request.spec
    if request.context_logits is not None:
        request.context_logits[positions.start : positions.stop] = logits[
            row : row + len(positions)
        ]
    if request.prompt_logprobs is None:
        return
    first = max(positions.start + 1, spec.first_scored)
    tokens = spec.prompt[first : positions.stop + 1]
    first_row = row + first - 1 - positions.start
    rows = list(range(first_row, first_row + len(tokens)))
    scores = backend.score(logits, rows, tokens, [spec.params.prompt_logprobs or 0] * len(tokens))
    request.prompt_logprobs[first : first + len(tokens)] = map(to_logprobs, tokens, scores)


def draw_and_check(
    backend: Backend,
    logits: Logits,
    due: list[tuple[Choice, range]],
    report: Callable[[Choice], None],
) -> int:
    """Draws from each choice's rows in turn, for as long as it draws what was guessed.

    It reports each right guess before it goes on, and returns how many there were.
    """
    right = place = 0
    while due:
        draw_tokens(backend, logits, [(choice, rows[place]) for choice, rows in due])
        due = [
            (choice, rows)
            for choice, rows in due
            if place + 1 < len(rows)
            and not (choice.finish_reason or choice.request.error)
            and choice.tokens[-1] == choice.sequence.draft[place]
        ]
        for choice, _ in due:
            report(choice)
        right, place = right + len(due), place + 1
    return right


def draw_tokens(backend: Backend, logits: Logits, due: list[tuple[Choice, int]]) -> None:
    """Gives each choice a token from its row, or its request an error."""
    draws: list[SampleParams] = []
    raw_rows: dict[int, Floats] = {}
    for choice, row in due:
        request = choice.request
        params = request.spec.params
        processed = request.scores_output and params.logprobs_mode == "processed"
        if params.return_generation_logits:
            choice.logits.append(logits[row : row + 1].copy())
        if choice.adjustments:
            if request.scores_output and not processed:
                raw_rows[row] = logits[row].copy()
            try:
                for adjust in choice.adjustments:
                    if isinstance(adjust, Penalties):  # The row need not leave its device.
                        backend.penalize(logits, row, adjust.after(choice.tokens))
                    else:
                        adjust(logits[row], choice.tokens)
            except RequestError as error:
                request.error = request.error or error
        draws.append(
            SampleParams(row, *request.draw_settings, choice.index, choice.generated, processed)
        )

    scored = []
    for (choice, row), token in zip(due, backend.sample(logits, draws), strict=True):
        request = choice.request
        if token < 0 and not request.error:
            request.error = RequestError(
                f"no token can be drawn at output position {choice.generated}: "
                "every token is banned, or the logits hold NaN or +inf"
            )
        if request.error:
            continue
        if request.scores_output:
            scored.append((choice, row, token))
        choice.accept(token)

    if scored:
        for row, raw in raw_rows.items():
            logits[row] = raw
        choices, rows, tokens = zip(*scored, strict=True)
        top = [choice.request.spec.params.logprobs or 0 for choice in choices]
        scores = backend.score(logits, rows, tokens, top)
        for choice, token, score in zip(choices, tokens, scores, strict=True):
            choice.logprobs.append(to_logprobs(token, score))


def to_logprobs(token: int, score: TokenLogprobs) -> Logprobs:
    logprob, rank, top_tokens, top_logprobs = score
    found = {
        other: Logprob(value, place)
        for place, (other, value) in enumerate(zip(top_tokens, top_logprobs, strict=True), 1)
        if value > -math.inf
    }
    found.setdefault(token, Logprob(logprob, rank))
    return found
