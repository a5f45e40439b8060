"""Small models with random weights, saved as `transformers` saves real ones."""

import copy
import json
import random
import re

VOCABULARY = 300
BOS, EOS, END_OF_TURN = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}<end>"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
# No width is a multiple of any tile.
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


def tokens(count, seed=0):
    numbers = random.Random(seed)
    return [numbers.randrange(256) for _ in range(count)]


def randomize(model):
    """Weights large enough that a wrong mask or position shows."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = parameter.data + 0.3 * noise if "norm" in name else 0.15 * noise
        if re.search(r"router\.\w*scale|self_attn.sinks", name):
            parameter.data = 1 + 0.3 * noise
        if name.endswith("dt_bias"):  # Some states then last for hundreds of tokens.
            parameter.data -= torch.linspace(0, 6, len(noise))
    for name, buffer in model.named_buffers():
        middle = {"bias": 0, "scalar": 1, "scale": 1, "min": -1.5, "max": 1.5}
        if (kind := re.split("[._]", name)[-1]) in middle and re.search(
            "bias|layer_s|std_|put_m", name
        ):
            buffer.copy_(middle[kind] + 0.15 * torch.randn(buffer.shape, generator=generator))
    return model.eval()


def random_model(model_type="llama", **config):
    from transformers import AutoConfig, AutoModelForCausalLM

    made = AutoConfig.for_model(model_type, **SHAPE | config)
    return randomize(AutoModelForCausalLM.from_config(made, attn_implementation="eager"))


def reference_logits(model, prompt):
    import torch

    with torch.no_grad():
        return model(input_ids=torch.tensor([prompt]), use_cache=False).logits[0].float().numpy()


def float64_logits(model, prompt):
    """In float32 a recurrent model's own rounding can use up over half of a test's bound."""
    import torch

    def widen(value):
        return torch.float64 if value is torch.float32 else value

    class Widened(torch.overrides.TorchFunctionMode):  # `transformers` narrows in many layers.
        def __torch_function__(self, function, types, args=(), kwargs=None):
            function = torch.Tensor.double if function is torch.Tensor.float else function
            return function(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})

    model = copy.deepcopy(model).double()
    model.set_experts_implementation("eager")
    with Widened():
        return reference_logits(model, prompt)


def byte_symbols():
    """How a byte-level vocabulary spells each byte."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return [symbol for _, symbol in sorted(bytes_to_unicode().items())]


def save_tokenizer(folder, template=TEMPLATE, extra=()):
    """Token i is byte i, and the last ones are `ab`, `cd` and `ef`. Encoding puts BOS first."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    vocabulary = {symbol: byte for byte, symbol in enumerate(byte_symbols())}
    names = ["<s>", "</s>", "<end>", *(f"[{n}]" for n in range(VOCABULARY - 262)), "ab", "cd", "ef"]
    names[3 : 3 + len(extra)] = extra
    vocabulary |= {name: 256 + number for number, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.add_special_tokens(names[: 3 + len(extra)])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>", "__type": "AddedToken"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))


def save_tiny(folder):
    random_model().bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
