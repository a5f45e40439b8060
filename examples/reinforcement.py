"""Teaches a model to answer with an even digit. echoic samples, and PyTorch trains.

It needs `torch` and `transformers`. To be quick on a CPU, it trains only the last layer.
"""

import torch
from transformers import AutoModelForCausalLM

from echoic import LLM, SamplingParams

MODEL, PROMPT, STEPS, GROUP = "HuggingFaceTB/SmolLM2-135M-Instruct", "The answer is ", 4, 16

policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
policy.model.layers[-1].requires_grad_(True)
trained = {name: tensor for name, tensor in policy.named_parameters() if tensor.requires_grad}
optimizer = torch.optim.Adam(trained.values(), lr=1e-3)

with LLM(MODEL) as llm:
    for step in range(STEPS):
        params = SamplingParams(max_tokens=3, ignore_eos=True, temperature=1, n=GROUP, seed=step)
        group = llm.generate(PROMPT, params)
        rewards = torch.tensor([float(own.text[:1] in tuple("2468")) for own in group.outputs])
        print(f"step {step}: mean reward {rewards.mean():.2f}")

        tokens = torch.tensor([group.prompt_token_ids + own.token_ids for own in group.outputs])
        logprobs = policy(tokens[:, :-1], logits_to_keep=3).logits.log_softmax(-1)
        chosen = logprobs.gather(-1, tokens[:, -3:, None]).sum((1, 2))
        optimizer.zero_grad()
        (-(rewards - rewards.mean()) * chosen).mean().backward()
        optimizer.step()
        llm.update_weights(trained)
