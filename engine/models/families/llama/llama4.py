"""Llama 4. Three layers in four attend within chunks. The fourth sees all, and has no RoPE."""

from dataclasses import dataclass, replace

from engine.graph.program import Value
from engine.models.blocks import (
    Attention,
    DecoderLayer,
    FeedForward,
    GatedMlp,
    Scope,
    SparseMoe,
    WithSharedExpert,
)
from engine.models.common import (
    FULL,
    causal_lm,
    expert_counts,
    layer_count,
    layers_with_rope,
    read_attention,
    read_mlp,
    read_norm,
    with_attention_bias,
    with_interleaved_rope,
    with_window,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile

_CHUNKED = "chunked_attention"
_MODULE = "feed_forward"


@dataclass(frozen=True, kw_only=True)
class Llama4Attention(Attention):
    """Its window, if it has one, is a chunk."""

    growth: float = 0  # of the queries, with the logarithm of the periods before them
    period: int = 1

    def attend(self, scope: Scope, queries: Value) -> Value:
        if self.growth:
            queries = scope.ops.scale_by_position(queries, self.growth, self.period, shift=1)
        chunked = self.window > 0
        return scope.ops.attention(queries, scope.layer, self.scale, self.window, chunked)


class Llama4Moe(SparseMoe):
    module = _MODULE
    router = "router"

    def route(self, scope: Scope, x: Value) -> Value:
        return scope.ops.sigmoid_route(self.router_logits(scope, x), self.top_k, normalize=False)

    def mix(self, scope: Scope, x: Value, routes: Value) -> Value:
        return scope.ops.experts(x, routes, *self.matrices(scope, x.width), weighs_inputs=True)


def llama4_text(file: ConfigFile) -> ModelConfig:
    file.defaults(hidden_size=5120, intermediate_size=8192, num_hidden_layers=48)
    file.defaults(num_attention_heads=40, num_key_value_heads=8, head_dim=128)
    file.defaults(rms_norm_eps=1e-5, rope_theta=5e5, attention_chunk_size=8192)
    pairs = zip(_attentions(file), _mlps(file), strict=True)
    return causal_lm(file, [DecoderLayer(*pair, read_norm(file)) for pair in pairs])


def _attentions(file: ConfigFile) -> list[Attention]:
    plain = with_interleaved_rope(with_attention_bias(file, read_attention(file)))
    turned = Llama4Attention(**vars(plain))
    # The first checkpoints have a 4 for true.
    is_tuned = file.get("attn_temperature_tuning", True)
    growth = file.number("attn_scale", 0.1) if is_tuned else 0
    unturned = replace(turned, rope=None, growth=growth, period=file.size("floor_scale", 8192))
    if file.flag("use_qk_norm", True):
        # The model has it after RoPE. That is the same as before it, but for RoPE's magnitude.
        rope = plain.rope and replace(plain.rope, magnitude=1)
        turned = replace(turned, rope=rope, qk_norm=replace(read_norm(file), has_weight=False))

    has_rope = layers_with_rope(file)
    chunk = file.size("attention_chunk_size", 0, least=0)
    kinds = file.get("layer_types", [_CHUNKED if turns else FULL for turns in has_rope])
    if type(kinds) is not list or len(kinds) != len(has_rope):
        file.lacks("layer_types", f"a list of {len(has_rope)} names")
    if any(kind not in (FULL, _CHUNKED) for kind in kinds):
        file.refuse("layer_types")
    return [
        with_window(file, turned if turns else unturned, chunk if kind == _CHUNKED else 0)
        for turns, kind in zip(has_rope, kinds, strict=True)
    ]


def _mlps(file: ConfigFile) -> list[FeedForward]:
    shared = replace(read_mlp(file), module=f"{_MODULE}.shared_expert")
    sparse = WithSharedExpert(Llama4Moe(*expert_counts(file, 16, 1), shared.size), shared)
    dense = GatedMlp(file.size("intermediate_size_mlp", 16_384), module=_MODULE)
    layers = range(layer_count(file))
    step = file.size("interleave_moe_layer_step", 1)
    sparse_layers = file.get("moe_layers", list(layers[step - 1 :: step]))
    if type(sparse_layers) is not list:
        file.lacks("moe_layers", "a list of layers' numbers")
    return [sparse if layer in sparse_layers else dense for layer in layers]
