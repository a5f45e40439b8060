"""LoRA adapters with random weights, as PEFT saves them."""

import copy
import warnings

from echoic import LoRARequest


def save_adapter(model, folder, seed=0, **config):
    """Returns the request for it, and PEFT's model with it."""
    import peft
    import torch

    config = {"r": 5, "lora_alpha": 8, "target_modules": "all-linear"} | config
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**config))
    numbers = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = 0.08 * torch.randn(parameter.shape, generator=numbers)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
        # As PEFT decides, but without asking the Hub about the base.
        has_head = "lm_head" in config["target_modules"]
        adapted.save_pretrained(folder, save_embedding_layers=has_head and "auto")
    return LoRARequest(folder.name, seed, folder), adapted.eval()
