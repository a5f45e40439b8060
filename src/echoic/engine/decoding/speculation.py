"""How many tokens to guess for each sequence. No guess can change a result, only the speed.

A guess adds a row to the step. It pays if its chance of being accepted is above what a row costs,
counted in the tokens that the engine would make in that time.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from echoic.engine.decoding.drafters import Drafter
from echoic.engine.request import Choice

_PRIOR_WEIGHT, _MEMORY = 3.0, 0.93
_LEAST_CHANCE = 0.2
_ROW_SURCHARGE = 1.6  # Unlike a prompt's rows, a guess has logits and reads the whole context.
_FEWEST_FREE_ROWS = 5  # Reading the weights takes at least as long as computing so many rows.
_STEPS_BETWEEN_TRIALS = 32


@dataclass
class _Record:
    """How one sequence's guesses have fared, at each level of confidence."""

    right: list[float]
    made: list[float]
    guess: tuple[int, int, list[int]] | None = None
    """The latest: where it began, its first level, and its tokens."""
    idle_steps: int = 0

    def chance(self, level: int, priors: list[float]) -> float:
        level = min(level, len(priors)) - 1
        return (self.right[level] + _PRIOR_WEIGHT * priors[level]) / (
            self.made[level] + _PRIOR_WEIGHT
        )

    def learn(self, tokens: list[int]) -> None:
        if self.guess:
            start, first_level, guessed = self.guess
            for level, (guess, token) in enumerate(
                zip(guessed, tokens[start:], strict=False), first_level
            ):
                level = min(level, len(self.made)) - 1
                self.made[level] = self.made[level] * _MEMORY + 1
                self.right[level] = self.right[level] * _MEMORY + (guess == token)
                if guess != token:
                    break
            self.guess = None


class Speculator:
    def __init__(self, drafter: Drafter, longest: int) -> None:
        self.drafter = drafter
        self._longest = longest
        self._records: WeakKeyDictionary[Choice, _Record] = WeakKeyDictionary()
        self._step_seconds = self._row_seconds = 0.0

    def record_step(self, rows: int, prompt_tokens: int, seconds: float) -> None:
        self._row_seconds = min(seconds / rows, self._row_seconds or seconds)
        if not prompt_tokens:
            self._step_seconds = min(seconds, 1.05 * self._step_seconds or seconds)

    def draft(self, choices: list[Choice]) -> None:
        """Gives drafts to these choices, each of which has just got a token."""
        drafter, least = self.drafter, self._least_chance(len(choices))
        lengths, levels, unchecked = {}, {}, set()
        for choice in choices:
            if (record := self._records.get(choice)) is None:
                empty = [0.0] * len(drafter.priors)
                record = self._records[choice] = _Record(empty, empty.copy())
            record.learn(choice.tokens)
            room = min(self._longest, choice.sequence.final_length - len(choice.tokens))
            level = levels[choice] = room and drafter.confidence(choice)
            if not level:
                continue
            length, chance = 0, 1.0
            while (
                length < room
                and (chance := chance * record.chance(level + length, drafter.priors)) > least
            ):
                length += 1
            record.idle_steps = 0 if length else record.idle_steps + 1
            # A guess that is not computed still shows whether guessing has begun to pay.
            if not length and (
                not drafter.seconds or record.idle_steps % _STEPS_BETWEEN_TRIALS == 0
            ):
                length = 1
                unchecked.add(choice)
            if length:
                lengths[choice] = length
        for choice, tokens in (drafter.propose(lengths) if lengths else {}).items():
            self._records[choice].guess = len(choice.tokens), levels[choice], tokens
            if choice not in unchecked:
                choice.sequence.draft = tokens

    def _least_chance(self, streams: int) -> float:
        row, drafting = 1 / (streams + _FEWEST_FREE_ROWS), 0.0
        if self._step_seconds:
            row = min(row, _ROW_SURCHARGE * self._row_seconds / self._step_seconds)
            drafting = self.drafter.seconds / self._step_seconds
        return max(_LEAST_CHANCE, streams * row + drafting)
