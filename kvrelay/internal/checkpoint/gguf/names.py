"""The tensors that several architectures name alike, and llama.cpp's usual changes to them."""

from collections.abc import Callable

import numpy as np

from kvrelay.internal.checkpoint.gguf.architecture import Config, Origin, Settings, in_layers


def unpermuted(heads: str) -> Callable[[Config], list[int]]:
    """Returns the rows of Q or K in the checkpoint's order. `heads` is the key that counts them.

    RoPE turns a channel of a head's first half with one of its second. For Llama and its like,
    llama.cpp reorders the rows so that the two are neighbours.
    """

    def rows(config: Config) -> list[int]:
        numbers = np.arange(config[heads] * config["head_dim"]).reshape(config[heads], -1, 2)
        return list(map(int, numbers.swapaxes(1, 2).flat))

    return rows


DECODER = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "score": "cls.output",
} | in_layers(
    {
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.gate_up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
        "mlp.gate": "ffn_gate_inp",
        "mlp.experts.{}.gate_proj": "ffn_gate_exps",
        "mlp.experts.{}.up_proj": "ffn_up_exps",
        "mlp.experts.{}.down_proj": "ffn_down_exps",
    }
)
PERMUTED = DECODER | in_layers(
    {
        "self_attn.q_proj": Origin(("attn_q",), unpermuted("num_attention_heads")),
        "self_attn.k_proj": Origin(("attn_k",), unpermuted("num_key_value_heads")),
    }
)


def biases(file: Settings) -> Config:
    """Returns the settings that only the presence of tensors shows."""
    return {
        "attention_bias": file.has_tensor("blk.0.attn_q.bias"),
        "mlp_bias": file.has_tensor("blk.0.ffn_down.bias"),
    }


def less_one(name: str) -> Origin:
    """A norm that multiplies by 1 + weight, whose 1 llama.cpp has added already."""
    return Origin((name,), undo=lambda weight: weight - 1)
