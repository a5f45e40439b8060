"""Tasks that measure how good a model's output is."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from echoic.errors import ConfigError
from echoic.llm import LLM
from echoic.outputs import RequestOutput
from echoic.sampling_params import SamplingParams
from echoic.settings.validation import check_type

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?\d+(?:,\d{3})*(?:\.\d+)?")
_CALCULATOR_NOTE = re.compile(r"<<.*?>>")
_INSTRUCTION = "Think step by step, and end with the answer as a number."


def prompt_losses(output: RequestOutput) -> list[float]:
    """Minus the logprob of each prompt token that was scored."""
    pairs = zip(output.prompt_token_ids, output.outputs[0].prompt_logprobs or (), strict=True)
    return [-scores[token].logprob for token, scores in pairs if scores]


def perplexity(
    llm: LLM, text: str, context: int, limit: int | None, progress: bool
) -> dict[str, Any]:
    """Over pieces of `context` tokens that do not overlap. A piece's first token is not scored."""
    if llm.tokenizer is None:
        raise ConfigError("perplexity needs a tokenizer, and none was loaded")
    if context > llm.max_seq_len:
        raise ConfigError(f"a context of {context} exceeds max_seq_len={llm.max_seq_len}")
    tokens = llm.tokenizer.encode(text, add_special_tokens=False)[:limit]
    lead = _leading_tokens(llm)
    size = max(1, context - len(lead))
    pieces = [lead + tokens[start : start + size] for start in range(0, len(tokens), size)]
    if not pieces or len(pieces[0]) < 2:
        raise ConfigError("the text is too short to score")
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    losses = [
        loss for o in llm.generate(pieces, params, use_tqdm=progress) for loss in prompt_losses(o)
    ]
    mean = math.fsum(losses) / len(losses)
    return {
        "perplexity": math.exp(min(mean, 700)),
        "scored_tokens": len(losses),
        "context": context,
    }


def _leading_tokens(llm: LLM) -> list[int]:
    """What the tokenizer puts before a text, such as BOS."""
    assert llm.tokenizer is not None
    marked, bare = (llm.tokenizer.encode("a", add_special_tokens=flag) for flag in (True, False))
    return marked[: marked.index(bare[0])] if bare else []


@dataclass(frozen=True)
class Problem:
    question: str
    solution: str
    answer: Decimal

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        question = check_type("question", fields.get("question"), str, "a string")
        solution = fields.get("answer")
        if isinstance(solution, int | float):
            solution = str(solution)
        answer = final_number(check_type("answer", solution, str, "a string"))
        if answer is None:
            raise ConfigError("the answer holds no number")
        return cls(question, _CALCULATOR_NOTE.sub("", str(solution)), answer)


def final_number(text: str) -> Decimal | None:
    """The first number after `####`, or else the last number."""
    found = _NUMBER.findall(text.partition("####")[2])[:1] or _NUMBER.findall(text)
    return Decimal(re.sub("[$,]", "", found[-1])) if found else None


def gsm8k(
    llm: LLM,
    problems: Sequence[Problem],
    examples: Sequence[Problem],
    max_tokens: int,
    progress: bool,
) -> dict[str, Any]:
    """Greedy answers, through the chat template if the model has one."""
    params = SamplingParams(max_tokens=max_tokens)
    if llm.tokenizer and llm.tokenizer.chat_templates:
        chats = [list(_turns(problem, examples)) for problem in problems]
        outputs = llm.chat(chats, params, use_tqdm=progress)
    else:
        lead = "".join(f"Question: {e.question}\nAnswer: {e.solution}\n\n" for e in examples)
        prompts = [f"{lead}Question: {problem.question}\nAnswer:" for problem in problems]
        outputs = llm.generate(prompts, params.replace(stop="Question:"), use_tqdm=progress)
    replies = [output.outputs[0].text for output in outputs]
    correct = sum(
        final_number(r) == problem.answer for r, problem in zip(replies, problems, strict=True)
    )
    return {
        "accuracy": correct / len(problems),
        "correct": correct,
        "problems": len(problems),
        "shots": len(examples),
        "cut_short": sum(output.outputs[0].finish_reason == "length" for output in outputs),
        "replies": replies,
    }


def _turns(problem: Problem, examples: Sequence[Problem]) -> Iterator[dict[str, str]]:
    for example in examples:
        yield {"role": "user", "content": f"{example.question}\n{_INSTRUCTION}"}
        yield {"role": "assistant", "content": example.solution}
    yield {"role": "user", "content": f"{problem.question}\n{_INSTRUCTION}"}
