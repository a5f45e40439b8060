"""The flags and arguments of TensorRT-LLM's commands."""

from collections.abc import Iterator

import click

from echoic.errors import ConfigError
from echoic.settings.compatibility import SWITCHES, Honoured, Refused, find_rule, translate


class Group(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        try:
            return name, command, list(_rewrite(command, rest)) if command else rest
        except ConfigError as error:
            raise click.UsageError(str(error)) from None


def _rewrite(command: click.Command, given: list[str]) -> Iterator[str]:
    takes_value = {
        flag: not option.is_flag
        for option in command.params
        if isinstance(option, click.Option)
        for flag in (*option.opts, *option.secondary_opts)
    }
    words = iter(given)
    for word in words:
        flag, equals, value = word.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        rule = find_rule("flags", name) if word.startswith("--") else None
        if isinstance(rule, Honoured) and (rule.renamed or "").startswith("--"):
            flag, rule = str(rule.renamed), None
        if word == "--":
            yield from (word, *words)
        elif (own := flag.replace("_", "-")) in takes_value:
            yield flag + equals + value
            if takes_value[own] and not equals:
                yield from (following for _, following in zip(range(1), words, strict=False))
        elif rule is None or rule == Honoured():
            refusal = find_rule("arguments", word)
            if isinstance(refusal, Refused) and command.name in ("serve", "bench", "eval"):
                raise ConfigError(f"{word} is not supported: {refusal.reason}")
            yield word
        else:
            value = value if equals or name in SWITCHES else next(words, "")
            if isinstance(rule, Honoured):
                yield f"--set={rule.renamed}={value}"
            else:
                translate("flags", {name: value})
