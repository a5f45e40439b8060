"""The tokenizer that `LLM` hands out."""

from typing import Any

from echoic.errors import ArgumentError
from echoic.inputs.tokenizer import Tokenizer

_CHAT_OPTIONS = ("tools", "chat_template", "continue_final_message", "reasoning_effort")
_OUTPUT_OPTIONS = ("return_tensors", "return_dict", "padding", "truncation", "max_length")


class ChatTokenizer(Tokenizer):
    """A view of the engine's tokenizer that can also apply its chat template."""

    __slots__ = ("_reply_format",)

    def __init__(self, plain: Tokenizer, reply_format: str) -> None:
        self.__dict__, self._reply_format = vars(plain), reply_format

    def apply_chat_template(
        self,
        conversation: Any,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> Any:
        """With the arguments and defaults of `transformers`. It returns text or a list of ids."""
        from echoic.chat.templates import ChatOptions, find_template

        for name in _OUTPUT_OPTIONS:
            if variables.pop(name, None):
                raise ArgumentError(f"{name} is not supported: the result is text or token ids")
        named = {name: variables.pop(name) for name in _CHAT_OPTIONS if name in variables}
        options = ChatOptions(
            add_generation_prompt=add_generation_prompt, chat_template_kwargs=variables, **named
        )
        template = find_template(self, options, self._reply_format)

        def apply(messages: Any) -> Any:
            text = template.prompt(messages, options, None)["prompt"]
            return self.encode(text, False) if tokenize else text

        is_batch = conversation and isinstance(conversation[0], list | tuple)
        return list(map(apply, conversation)) if is_batch else apply(conversation)
