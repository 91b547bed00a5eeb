"""Draft models for tests. As a program it is `kvrelay`, with drafts that always seem to pay."""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from decode_node.speculation import draft_model
from decode_node.speculation.policy import Prices


def save_draft(target, folder, *, noise=0.0, extra_tokens=0, **config):
    """Copies a tiny model, with noise in its weights and its embeddings padded or cut."""
    shutil.copytree(target, folder, dirs_exist_ok=True)
    generator = torch.Generator().manual_seed(0)
    weights = load_file(target / "model.safetensors")
    for name, weight in weights.items():
        weight = weight + noise * torch.randn(weight.shape, generator=generator)
        if "embed_tokens" in name or "lm_head" in name:
            weight = torch.nn.functional.pad(weight, (0, 0, 0, extra_tokens))
        weights[name] = weight.contiguous()
    save_file(weights, folder / "model.safetensors")
    saved = json.loads((target / "config.json").read_text())
    saved["vocab_size"] += extra_tokens
    (folder / "config.json").write_text(json.dumps(saved | config))
    return folder


def cheap_prices(target, draft):
    """Stands in for measured times, by which a tiny model's draft costs as much as the model."""
    return Prices(1 + 0.002 * np.arange(len(target)), np.full(len(draft), 0.002))


if __name__ == "__main__":
    from launcher import cli

    draft_model.Prices = cheap_prices
    cli.main()
