"""Adapters that peft trains for a few steps and saves, and peft as their oracle."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.models.checkpoints import load_oracle

# Between them: every linear, parts of fused linears, ranks around a panel's 16, and every scaling.
KINDS = {
    "all": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    "qv": {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
    "rs": {"r": 20, "lora_alpha": 8, "use_rslora": True, "target_modules": ["k_proj", "up_proj"]},
    "patterns": {
        "r": 4,
        "target_modules": ["v_proj", "down_proj"],
        "layers_to_transform": [0, 2],
        "rank_pattern": {"down_proj": 1},
        "alpha_pattern": {r"layers\.0\..*_proj": 20},
    },
}


def train_adapter(base, folder, *, seed=0, **config):
    torch.manual_seed(seed)
    model = get_peft_model(load_oracle(base), LoraConfig(task_type="CAUSAL_LM", **config))
    tokens = torch.randint(300, (1, 16))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    model.save_pretrained(folder)
    return folder


def load_peft(base, adapter):
    return PeftModel.from_pretrained(load_oracle(base), adapter).eval().requires_grad_(False)


def lora_flags(folders):
    return tuple(f"{name}={folder}" for name, folder in folders.items())
