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
# A recurrent head's rate of decay, which the converter saves as -exp(A_log).
A_LOG = Origin(("ssm_a",), undo=lambda rates: np.log(-rates))


def shared_expert(module: str) -> dict[str, str | Origin]:
    """Names the MLP that every token passes through, beside a layer's experts."""
    return in_layers({f"{module}.{n}_proj": f"ffn_{n}_shexp" for n in ("gate", "up", "down")})


def fused_experts(module: str, size: str = "moe_intermediate_size") -> dict[str, str | Origin]:
    """Names experts whose gates and ups are one tensor. `size` is the key of either's rows."""

    def half(index: int) -> Origin:
        def rows(config: Config) -> range:
            return range(index * config[size], (index + 1) * config[size])

        return Origin(("ffn_gate_up_exps",), rows)

    return in_layers({f"{module}.{{}}.gate_proj": half(0), f"{module}.{{}}.up_proj": half(1)})


def layer_types(file: Settings, period: int) -> list[str]:
    """Says which layers have a window. Unless the file says, all but each `period`th do."""
    key = "attention.sliding_window_pattern"
    if isinstance(file.get(key), list):
        slides = file.by_layer(key)
    else:
        period = file.count(key, period)
        slides = [not period or (layer + 1) % period > 0 for layer in range(file.layers)]
    return ["sliding_attention" if each else "full_attention" for each in slides]


def rope_pattern(file: Settings) -> list[int] | None:
    """Returns a 1 for each layer that has RoPE, or None if the file leaves that to the family."""
    key = "attention.rope_pattern"
    return None if file.get(key) is None else list(map(int, file.by_layer(key)))


def biases(file: Settings) -> Config:
    """Returns the settings that only the presence of tensors shows."""
    return {
        "attention_bias": file.has_tensor("blk.0.attn_q.bias"),
        "mlp_bias": file.has_tensor("blk.0.ffn_down.bias"),
    }


def less_one(name: str) -> Origin:
    """A norm that multiplies by 1 + weight, whose 1 llama.cpp has added already."""
    return Origin((name,), undo=lambda weight: weight - 1)
