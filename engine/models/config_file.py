"""Checked reads of config.json. It notes what is read, so that nothing that matters is ignored."""

import json
import math
from typing import Any, NoReturn

from kvrelay.internal.errors import SetupError

# Settings that change the maths in some family, and the value with which each does nothing.
# Null always does nothing.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "lm_head_bias", "qkv_bias", "use_bias"), False),
    **dict.fromkeys(("use_qk_norm", "qk_layernorm", "use_parallel_residual"), False),
    **dict.fromkeys(("alibi", "rope_interleaved", "use_mrope", "use_logn_attn"), False),
    **dict.fromkeys(("use_bidirectional_attention", "use_sliding_window"), False),
    **dict.fromkeys(("is_encoder_decoder", "add_cross_attention"), False),
    "is_causal": True,
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1),
    **dict.fromkeys(("logit_scale", "scale_emb", "routed_scaling_factor", "rope_ratio"), 1),
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct", "interpolate_factor"), 1),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 0),
    **dict.fromkeys(("n_shared_experts", "num_kv_shared_layers"), 0),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size"), 0),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv")),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "scale_depth")),
    **dict.fromkeys(("sliding_window", "interleaved_sliding_window", "attention_chunk_size")),
    **dict.fromkeys(("dual_chunk_attention_config", "llama_4_scaling", "no_rope_layers")),
    **dict.fromkeys(("rope_local_base_freq", "layer_rope_theta", "kv_lora_rank")),
    "per_layer_config": {},
    "position_embedding_type": "rope",
    "scoring_func": "softmax",
}


class ConfigFile:
    """A config's settings. In each reader, `default` serves for one that is absent or null."""

    def __init__(
        self,
        values: dict[str, Any],
        name: str = "config.json",
        how_to_unset: str = "set it to null with --hf-overrides",
    ) -> None:
        self._values = dict(values)
        self._name = name
        self._how_to_unset = how_to_unset
        self._read: set[str] = set()

    def defaults(self, **values: Any) -> None:
        """Sets a family's defaults. They fill only what is absent, since null can mean none."""
        self._values = values | self._values

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self._values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            kinds = {0: "a whole number", 1: "a positive whole number"}
            self.lacks(key, kinds.get(least, f"a whole number of at least {least}"))
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_positive(value):
            self.lacks(key, "a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.get(key)
        if not (type(values) is list and len(values) == count and all(map(_is_positive, values))):
            self.lacks(key, f"a list of {count} positive numbers")
        return values

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if type(value) is not bool:
            self.lacks(key, "true or false")
        return value

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if type(value) is not dict:
            self.lacks(key, "a JSON object")
        return value

    def expect(self, key: str, *allowed: Any) -> None:
        """Refuses a setting unless it is absent or has one of the `allowed` values."""
        if self.get(key, allowed[0]) not in allowed:
            self.refuse(key)

    def refuse_unread(self, **more_neutral: Any) -> None:
        """Refuses any setting that would change the maths, and that the family has not read."""
        for key, neutral in (_NEUTRAL | more_neutral).items():
            if key not in self._read:
                self.expect(key, neutral)

    def refuse(self, key: str) -> NoReturn:
        raise SetupError(
            f"{self._name} sets {key} to {json.dumps(self._values[key])[:80]}, which changes the "
            "maths and is not implemented for this architecture. If the model is right without "
            f"it, {self._how_to_unset}."
        )

    def lacks(self, key: str, kind: str) -> NoReturn:
        raise SetupError(f"{self._name} needs {key}, as {kind}.")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
