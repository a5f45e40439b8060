"""`/v1/completions`."""

from typing import Any

from starlette.responses import Response

from echoic.inputs.prompts import is_single
from echoic.outputs import CompletionOutput, Logprobs, RequestOutput
from echoic.serve.dialects.choices import Envelope
from echoic.serve.dialects.schema import CompletionRequest
from echoic.serve.errors import ApiError
from echoic.serve.generation import Generation, Service, read_format
from echoic.serve.logprobs import CompletionLogprobs, narrowed, prompt_logprobs

_ENVELOPE = Envelope("cmpl", "text_completion", "text_completion")


async def complete(service: Service, body: CompletionRequest) -> Response:
    model = await service.models.open(body.model)
    tokenizer = model.llm.tokenizer
    if body.echo and model.llm.is_encoder_decoder:
        raise ApiError("echo does not apply: this model's prompt goes to its encoder", "echo")
    tops = {body.prompt_logprobs, body.logprobs if body.echo else None}
    widest = max((top for top in tops if top is not None), default=None)
    if body.prompt_logprobs_start is not None and widest is None:
        message = "prompt_logprobs_start needs echo and logprobs, or prompt_logprobs"
        raise ApiError(message, "prompt_logprobs_start")
    prompts: Any = [body.prompt] if is_single(body.prompt) else body.prompt
    run = await Generation.prepare(
        service,
        model,
        body,
        lambda: prompts,
        logprobs=body.logprobs,
        prompt_logprobs=widest,
        prompt_logprobs_start=body.prompt_logprobs_start,
        **read_format(body, body.response_format, "response_format"),
    )
    begun: dict[int, tuple[str, CompletionLogprobs]] = {}

    def echoed(output: RequestOutput) -> str:
        if output.prompt is not None and not body.truncate_prompt_tokens:
            return output.prompt
        return tokenizer.decode(output.prompt_token_ids, False) if tokenizer else ""

    def scores(output: RequestOutput, top: int) -> list[Logprobs | None]:
        every = output.outputs[0].prompt_logprobs or []
        return every if top == widest else narrowed(output.prompt_token_ids, every, top)

    def render(index: int, output: RequestOutput, choice: CompletionOutput) -> list[dict[str, Any]]:
        if first := index not in begun:
            begun[index] = echoed(output) if body.echo else "", CompletionLogprobs(tokenizer)
        lead, scorer = begun[index]
        logprobs = None
        if body.logprobs is not None:
            shown = first and body.echo
            tokens = output.prompt_token_ids if shown else []
            logprobs = scorer.describe(tokens, scores(output, body.logprobs) if shown else [], lead)
            scorer.offset = max(scorer.offset, len(lead))
            said = scorer.describe(choice.token_ids_diff, choice.logprobs_diff, lead + choice.text)
            logprobs = {key: values + said[key] for key, values in logprobs.items()}
        rendered: dict[str, Any] = {
            "index": index,
            "text": lead * first + choice.text_diff,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
        }
        if choice.finish_reason:
            rendered["stop_reason"] = choice.stop_reason
        if first and body.prompt_logprobs is not None:
            own = scores(output, body.prompt_logprobs)
            rendered["prompt_logprobs"] = prompt_logprobs(tokenizer, own)
        if body.return_token_ids:
            rendered["token_ids"] = choice.token_ids_diff
            rendered["prompt_token_ids"] = output.prompt_token_ids if first else None
        return [rendered]

    return await _ENVELOPE.reply(run, body, render)
