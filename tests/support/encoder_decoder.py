"""Small encoder-decoder models with random weights, and inputs for them."""

import numpy as np

from support.models import VOCABULARY, randomize, save_tokenizer, tokens

START, POSITIONS = 256, 150
_IDS = {
    "vocab_size": VOCABULARY,
    "decoder_start_token_id": START,
    "eos_token_id": 257,
    "pad_token_id": 299,
}
_BIASED = _IDS | {
    "d_model": 36,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 50,
    "decoder_ffn_dim": 70,
    "bos_token_id": START,
}
_WHISPER = _BIASED | {"max_source_positions": POSITIONS, "begin_suppress_tokens": None}
_T5 = _IDS | {
    "d_model": 36,
    "d_kv": 10,
    "d_ff": 50,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 3,
}
MODELS = {
    "whisper": ("whisper", _WHISPER),
    "whisper, 128 mels": ("whisper", _WHISPER | {"num_mel_bins": 128}),
    "t5": ("t5", _T5),
    "flan-t5": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", _BIASED | {"scale_embedding": True, "forced_eos_token_id": None}),
}


def save_model(name, folder):
    import torch
    from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq

    model_type, config = MODELS[name]
    kind = AutoModelForSpeechSeq2Seq if model_type == "whisper" else AutoModelForSeq2SeqLM
    model = randomize(kind.from_config(AutoConfig.for_model(model_type, **config)))
    if model_type == "bart":
        model.final_logits_bias += torch.linspace(-1, 1, VOCABULARY)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def clip(seed=0, seconds=2.0, rate=16_000):
    """A chirp in noise."""
    time = np.arange(int(seconds * rate)) / rate
    noise = np.random.default_rng(seed).standard_normal(len(time))
    return (0.3 * np.sin(2000 * (seed + 1) * time**2) + 0.02 * noise).astype(np.float32)


def audio_prompt(source, prefix=""):
    key = "prompt" if isinstance(prefix, str) else "prompt_token_ids"
    return {key: prefix, "multi_modal_data": {"audio": [source]}}


def request(name, seed):
    """Different seeds have equal decoder prompts, and texts that share a prefix."""
    if name.startswith("whisper"):
        return audio_prompt((clip(seed), 16_000), tokens(40))
    return tokens(70) + tokens(80, seed + 1)
