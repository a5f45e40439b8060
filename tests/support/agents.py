"""A server whose model says what a test tells it to, in a real family's format."""

from contextlib import contextmanager

from support.chats import tokens_of
from support.models import EOS, random_model, save_tokenizer
from support.runs import forcing
from support.server import thread_server


@contextmanager
def scripted_server(folder, template, format=None, length=1024, **settings):
    """Its model says `script`, or what that makes of the prompt. `prompts` has what it was asked.

    The marks of `format` are tokens."""
    random_model(max_position_embeddings=length).save_pretrained(folder)
    save_tokenizer(folder, template, tokens_of(format) if format else ())
    with thread_server(folder, **settings) as server:
        server.prompts, prepare = [], server.llm._client.prepare

        def scripted(prompts, params, *rest, **options):
            server.prompts.append(prompt := prompts[0]["prompt"])
            text = server.script(prompt) if callable(server.script) else server.script
            script = forcing([*server.llm.tokenizer.encode(text, False), EOS]).logits_processor
            return prepare(prompts, params, *rest, **options, logits_processor=script)

        server.llm._client.prepare = scripted
        yield server
