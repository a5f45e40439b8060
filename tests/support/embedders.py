"""Small embedders and rerankers with random weights, in sentence-transformers' folders."""

import json

from support.models import BOS, EOS, VOCABULARY, edit_json, random_model, randomize, save_tokenizer

TEXTS = ["", "a", "Ünïcode 😀 and <end> in it", "The tide rises. " * 3, "x" * 150, "Long. " * 47]
ENCODERS = ("bert", "xlm-roberta", "mpnet")
_SHAPE = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2}
_SHAPE |= {"vocab_size": VOCABULARY, "num_attention_heads": 6, "max_position_embeddings": 302}


def save_encoder(folder, kind="bert", labels=0):
    """With `labels`, it is a cross-encoder. Token 1 is the padding."""
    import transformers

    config = transformers.AutoConfig.for_model(
        kind, **_SHAPE, pad_token_id=1, num_labels=labels or 2
    )
    auto = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    model = randomize(auto.from_config(config))
    for name, parameter in model.named_parameters():
        parameter.data += name.endswith("LayerNorm.weight")
    model.save_pretrained(folder)
    _save_tokenizer(folder, "<s> $A </s>", types=kind == "bert")
    return folder


def save_decoder(folder, whole=False):
    """Qwen3, as an embedder has it: without a head, unless it is `whole`."""
    model = random_model("qwen3")
    (model if whole else model.model).save_pretrained(folder)
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    _save_tokenizer(folder, "$A </s>")
    return folder


def add_modules(folder, modes=("mean",), dense=(), normalize=True, include_prompt=True, **texts):
    """Each of `dense` is a width and an activation."""
    import torch
    from safetensors.torch import save_file

    pooling = {"embedding_dimension": 72, "pooling_mode": modes, "include_prompt": include_prompt}
    modules, width = [("Transformer", "", None), ("Pooling", "1_Pooling", pooling)], 72 * len(modes)
    numbers = torch.Generator().manual_seed(0)
    for outputs, activation in dense:
        (folder / (path := f"{len(modules)}_Dense")).mkdir()
        shapes = {"linear.weight": (outputs, width), "linear.bias": (outputs,)}
        tensors = {name: 0.1 * torch.randn(own, generator=numbers) for name, own in shapes.items()}
        save_file(tensors, folder / path / "model.safetensors")
        config = {"in_features": width, "out_features": (width := outputs)}
        modules.append(("Dense", path, config | {"activation_function": f"torch.nn.{activation}"}))
    modules += [("Normalize", "9_Normalize", None)] * normalize
    listed = []
    for number, (kind, path, config) in enumerate(modules):
        kind = f"sentence_transformers.models.{kind}"
        listed.append({"idx": number, "name": str(number), "path": path, "type": kind})
        if config:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 290}')
    (folder / "config_sentence_transformers.json").write_text(json.dumps(texts))
    return folder


def _save_tokenizer(folder, single, types=False):
    from tokenizers import Tokenizer, processors

    save_tokenizer(folder, None)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single, f"{single} $B:{int(types)} </s>:{int(types)}", [("<s>", BOS), ("</s>", EOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * types]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": names}
    edit_json(folder / "tokenizer_config.json", **config, pad_token="</s>", model_max_length=290)
