"""Qwen's head for multi-token prediction, which `transformers` skips, made of its own layers."""

import torch
from safetensors.torch import load_file, save_file

from support.families import family_model
from support.models import edit_json, randomize


class Head(torch.nn.Module):
    def __init__(self, name, **changes):
        super().__init__()
        one = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": []}
        self.whole = family_model(name, **changes | one)
        norm, size = type(self.whole.model.norm), self.whole.config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = norm(size), norm(size)
        self.fc = torch.nn.Linear(2 * size, size, bias=False)
        randomize(self)

    def add_to(self, folder):
        self.whole.save_pretrained(folder / "head")
        tensors = {n: own for n, own in self.state_dict().items() if "whole" not in n}
        for name, own in load_file(folder / "head/model.safetensors").items():
            if "layers." in name or name.endswith(".norm.weight"):
                tensors[name.removeprefix("model.").removeprefix("language_model.")] = own
        path = folder / "model.safetensors"
        save_file(load_file(path) | {f"mtp.{n}": own for n, own in tensors.items()}, path)
        edit_json(folder / "config.json", mtp_num_hidden_layers=1)

    @torch.no_grad()
    def logits(self, model, known, guesses):
        """Those of the token that follows the `known` ones and the head's earlier `guesses`."""
        hidden = model.model(torch.tensor([known[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(guesses) + 1):
            embedded = model.model.embed_tokens(torch.tensor([known[1:] + guesses[:count]]))
            parts = self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)
            x = self.fc(torch.cat(parts, -1))
            last = self.whole.model(inputs_embeds=x, use_cache=False).last_hidden_state[:, -1:]
            hidden = torch.cat([hidden, last], 1)
        return model.lm_head(last)[0, 0].numpy()


def save_with_head(name, folder):
    model, head = family_model(name), Head(name)
    model.save_pretrained(folder)
    head.add_to(folder)
    return model, head


def head_errors(llm, model, head, monkeypatch, prompt, params):
    """How far the logits of each guess are from the reference's, and the output."""
    from echoic.engine.decoding.mtp import HeadDrafter

    errors, step = [], HeadDrafter._step

    def checked(self, hidden, drafts):
        ((choice, guesses),), run = drafts.items(), self._program.run
        expected = head.logits(model, choice.tokens, guesses)

        class Spy:
            def run(batch):
                outputs = run(batch)
                errors.append(
                    abs(torch.as_tensor(outputs.logits[0]).cpu().numpy() - expected).max()
                )
                return outputs

        program, self._program = self._program, Spy
        following = step(self, hidden, drafts)
        self._program = program
        return following

    with monkeypatch.context() as patch:
        patch.setattr(HeadDrafter, "_step", checked)
        return errors, llm.generate(prompt, params)
