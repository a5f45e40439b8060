"""Four layers of Llama-3.1-8B's width with random weights, against `transformers`."""

import pytest

from echoic.backends.choice import place
from echoic.measure.accuracy import mean_kl

from support.llama_8b import save_config
from support.models import tokens
from support.runs import context_logits

pytestmark = pytest.mark.torch


@pytest.mark.parametrize(
    "shrunk",
    [
        pytest.param(False, id="8B", marks=pytest.mark.gpu),
        pytest.param(True, id="shrunk", marks=pytest.mark.slow),
    ],
)
def test_16_bits_are_as_close_to_float32_as_in_transformers(
    make_llm, tmp_path, shrunk, record_property
):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(save_config(tmp_path, shrunk=shrunk))
    config.num_hidden_layers = min(4, config.num_hidden_layers)
    prompt = tokens(20 if shrunk else 300)
    torch.manual_seed(0)
    with torch.device(place(backend="torch").device), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config).eval()
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
        model.save_pretrained(tmp_path)
        ids = torch.tensor([prompt])
        theirs = model(ids).logits[0].float().cpu().numpy()
        expected = model.float()(ids).logits[0].cpu().numpy()
    del model
    llm = make_llm(tmp_path, backend="torch", skip_tokenizer_init=True)
    our_kl, their_kl = mean_kl(expected, context_logits(llm, prompt)), mean_kl(expected, theirs)
    record_property("Our KL", our_kl)
    record_property("KL of transformers", their_kl)
    assert our_kl <= 2 * their_kl
