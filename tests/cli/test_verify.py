"""`verify` can fail: for each kind of model, a planted fault is found by the row that is for it.

That it passes without one is tested beside each kind.
"""

from functools import cache

import numpy as np
import pytest
from click.testing import CliRunner

from echoic import LLM, ConfigError, LoRARequest
from echoic.backends.cpu import CpuBackend
from echoic.backends.cpu.program import CpuProgram
from echoic.cache import KvCache
from echoic.cache.states import SequenceState
from echoic.cli.app import app
from echoic.engine.decoding.mtp import HeadDrafter
from echoic.engine.decoding.speculation import Speculator
from echoic.engine.multimodal.encoder_runner import EmbeddingCache
from echoic.engine.pooling.vectors import LogOdds, Pool
from echoic.engine.request import Choice
from echoic.inputs.vision import gemma, video
from echoic.measure.verify import verify

from support import gguf_files
from support.adapters import save_adapter
from support.embedders import add_modules, save_decoder, save_encoder
from support.families import FAMILIES, family_model
from support.models import random_model, save_tiny, save_tokenizer
from support.prediction_head import save_with_head
from support.quantized import SCHEMES, save_quantized
from support.towers import MODELS, save_tower_model


def save_kind(kind, folder):
    if kind == "gguf":
        model = gguf_files.family_model("llama", **gguf_files.WIDE)
        made = gguf_files.convert("llama", model, gguf_files.mixed("Q4_K", "Q8_0"))
        return gguf_files.write(folder / "model.gguf", *made)
    if kind == "saved":
        with LLM(save_tiny(folder), quantization="int4") as llm:
            llm.save(folder := folder / "saved")
    elif kind == "encoder":
        add_modules(save_encoder(folder))
    elif kind == "cross-encoder":
        save_encoder(folder, labels=1)
    elif kind == "embedder that generates":
        add_modules(save_decoder(folder, whole=True))
    elif kind in MODELS:
        save_tower_model(kind, folder)
    else:
        if kind in SCHEMES:
            model = random_model(
                hidden_size=128, intermediate_size=128, num_attention_heads=8, head_dim=16
            )
            save_quantized(model, folder, *SCHEMES[kind], lambda name: False)
        elif kind == "head":
            save_with_head("qwen3_next", folder)
        else:
            (family_model(kind) if kind in FAMILIES else random_model()).save_pretrained(folder)
        save_tokenizer(folder, extra=("<|im_start|>", "<|im_end|>", "yes", "no"))
    return folder


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    return cache(lambda kind: str(save_kind(kind, tmp_path_factory.mktemp("kind"))))


def fault(owner, name):
    """The function takes the place of this one, which it gets as its first argument."""

    def planter(faulty):
        def plant(patch):
            right = getattr(owner, name)
            patch.setattr(owner, name, lambda *given, **named: faulty(right, *given, **named))

        plant.__name__ = faulty.__name__
        return plant

    return planter


@fault(CpuProgram, "run")
def a_batch_changes_a_last_bit(run, program, batch):
    outputs = run(program, batch)
    if len(batch.spans) > 1:
        for name in program.graph.results:
            getattr(outputs, name).view(np.uint32)[:] ^= 1
    return outputs


@fault(CpuBackend, "import_pages")
def pages_from_the_disk_are_not_read(read, backend, pages, fill):
    return True


@fault(KvCache, "_copy")
def a_state_is_not_copied(copy, cache, source, destination):
    if source.kind < len(cache.layout.kinds):
        copy(cache, source, destination)


@fault(SequenceState, "settle")
def a_state_keeps_wrong_guesses(settle, state, accepted, copies):
    wrong = [entry for at, entry in state._guessed.items() if at > accepted]
    position = settle(state, accepted, copies)
    copies += zip(wrong[0].pages, state.live.pages, strict=True) if wrong else ()
    return position


@fault(Speculator, "draft")
def nothing_is_guessed(draft, speculator, choices):
    pass


@fault(HeadDrafter, "_step")
def the_head_writes_to_the_models_keys(step, drafter, hidden, drafts):
    pages = next(iter(hidden)).sequence.table.kinds[0].pages
    drafter._backend.copy_page(pages[-1], pages[0])
    return step(drafter, hidden, drafts)


@fault(video._Frames, "__init__")
def the_key_has_one_frame(initialize, frames, *given):
    initialize(frames, *given)
    frames.digest = frames._frames[0].digest


@fault(gemma, "digest")
def the_key_lacks_the_picture(digest, *options, prefix):
    return digest(*options)


@fault(Choice, "__init__")
def the_key_lacks_the_adapter(initialize, choice, request, index):
    initialize(choice, request, index)
    choice.sequence.root = request.spec.root


@fault(CpuProgram, "run")
def a_batch_shares_an_adapter(run, program, batch):
    return run(program, batch._replace(adapters=batch.adapters[-1:] * len(batch.adapters)))


@fault(CpuProgram, "run")
def adapters_are_dropped(run, program, batch):
    return run(program, batch._replace(adapters=batch.adapters[:0]))


@fault(EmbeddingCache, "get")
def a_hit_gives_another_text(get, cache, key):
    return None if get(cache, key) is None else next(iter(cache._entries.values()))


@fault(Pool, "add")
def a_chunk_is_summed_apart(add, pool, rows):
    add(pool, np.vstack([rows.sum(0), np.zeros_like(rows[1:])]))


@fault(LogOdds, "read")
def a_score_takes_the_first_row(read, reader, outputs, rows, head):
    read(reader, outputs, slice(0, 1), head)


@pytest.mark.parametrize(
    ("kind", "plant", "row"),
    [
        ("gguf", a_batch_changes_a_last_bit, "in one batch"),
        ("nvfp4", a_batch_changes_a_last_bit, "in one batch"),
        ("saved", pages_from_the_disk_are_not_read, "from the disk, after a restart"),
        ("qwen3_moe", a_batch_changes_a_last_bit, "in one batch"),
        ("deepseek_v3", pages_from_the_disk_are_not_read, "from the disk, after a restart"),
        ("nemotron_h", a_state_is_not_copied, "in one batch"),
        ("lfm2", a_state_keeps_wrong_guesses, "speculating"),
        ("head", the_head_writes_to_the_models_keys, "speculating with its own head"),
        ("qwen3_vl", the_key_has_one_frame, "videos A, B, A in turn"),
        ("gemma4, two ways", the_key_lacks_the_picture, "pictures A, B, A in turn"),
        ("llama", the_key_lacks_the_adapter, "adapters A, B, A in turn"),
        ("llama", a_batch_shares_an_adapter, "adapters in one batch"),
        ("encoder", a_batch_changes_a_last_bit, "embed: in one batch"),
        ("cross-encoder", a_hit_gives_another_text, "rerank: repeated"),
        ("embedder that generates", a_chunk_is_summed_apart, "embed: chunks of 33"),
        ("qwen3", a_score_takes_the_first_row, "rerank: in one batch"),
    ],
)
def test_a_fault_is_found(path_of, monkeypatch, kind, plant, row):
    path = path_of(kind)
    plant(monkeypatch)
    assert next(check for check in verify(path) if check.name == row).differing


@pytest.mark.parametrize(
    ("plant", "row"),
    [(nothing_is_guessed, "speculating"), (adapters_are_dropped, "adapters A, B, A in turn")],
)
def test_equal_bits_are_not_enough(path_of, monkeypatch, plant, row):
    plant(monkeypatch)
    found = next(check for check in verify(path_of("llama")) if not check.passed)
    assert (found.name, found.differing) == (row, 0)


@pytest.mark.parametrize(
    ("kind", "last"),
    [("head", "speculating with its own head, repeated"), ("qwen3", "rerank: chunks of 33")],
)
def test_it_passes_up_to_the_rows_that_only_these_have(path_of, kind, last):
    assert next(own for own in verify(path_of(kind)) if own.name == last or not own.passed).passed


def test_it_takes_the_users_adapter(path_of, tmp_path):
    save_adapter(random_model(), tmp_path, target_modules=["lm_head", "v_proj"])
    flags = ["--lora", str(tmp_path), "--max-attention-window", "40", "--kv-cache-max-tokens", "70"]
    run = CliRunner().invoke(app, ["verify", path_of("llama"), *flags], standalone_mode=False)
    assert run.return_value == 0
    for kind, message in ("deepseek_v3", "another model"), ("encoder", "takes no adapter"):
        with pytest.raises(ConfigError, match=message):
            next(verify(path_of(kind), lora_request=LoRARequest("a", 0, tmp_path)))


def test_a_draft_length_alone_names_the_flag_that_it_lacks(path_of):
    run = CliRunner().invoke(app, ["verify", path_of("llama"), "--max-draft-len", "3"])
    assert "--speculate" in str(run.exception)
