"""Gemma 4's text model. Its global layers have wider heads than those with a window.

The small models (E2B and E4B) give each layer an embedding of its own, and their last layers attend
to the KV of earlier ones. So a prefill node stops before those. The large models take a global
layer's values from its keys' projection, and 26B-A4B has experts beside each MLP.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from engine.graph.cache_layout import CacheKind
from engine.graph.program import Matrix, Value
from engine.models.blocks import (
    Attention,
    DecoderLayer,
    FeedForward,
    GatedMlp,
    RmsNorm,
    Scope,
    SparseMoe,
)
from engine.models.common import (
    FULL,
    SLIDING,
    causal_lm,
    layer_count,
    read_norm,
    read_windows,
    with_attention_bias,
    with_window,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.decoder import Decoder
from engine.models.families.gemma.gemma3 import GELU, ropes_by_kind
from engine.models.rope import make_rope

_DEFAULT_ROPES = {
    SLIDING: {"rope_theta": 10_000},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True, kw_only=True)
class Gemma4Attention(Attention):
    value_norm: RmsNorm
    keys_are_values: bool  # before their norms
    kv_layer: int | None = None  # the earlier layer whose KV it reads, if it stores none

    @property
    def cache(self) -> CacheKind | None:
        return super().cache if self.kv_layer is None else None

    def project(self, scope: Scope, x: Value) -> Value:
        modules = self.qkv_modules(self.heads * self.head_dim, self.kv_heads * self.head_dim)
        if self.kv_layer is not None:
            return scope.linear({"q_proj": modules["q_proj"]}, x, self.qkv_bias)
        if self.keys_are_values:
            del modules["v_proj"]
        queries, *kv = scope.linear(modules, x, self.qkv_bias).split(*modules.values())
        keys = self._rotate(scope.child("k_norm"), kv[0])
        values = self.value_norm.record(scope, kv[-1], self.head_dim)
        scope.ops.store_kv(keys, values, scope.layer)
        return queries

    def attend(self, scope: Scope, queries: Value) -> Value:
        layer = scope.layer if self.kv_layer is None else self.kv_layer
        both_ways = self.both_ways(scope)
        return scope.ops.attention(queries, layer, self.scale, self.window, both_ways=both_ways)


@dataclass(frozen=True, kw_only=True)
class Gemma4Moe(SparseMoe):
    """Takes the residual stream as it is, since its router and its experts have a norm each."""

    norm: RmsNorm
    router = "router.proj"

    def record(self, scope: Scope, x: Value, residual: Value | None = None) -> Value:
        ops = scope.ops
        h = ops.rms_norm(x, scope.vector("router.scale", x.width), self.norm.eps)
        logits = ops.scale_add(self.router_logits(scope, h), x.width**-0.5)
        scales = scope.vector("router.per_expert_scale", self.experts)
        routes = ops.route(logits, self.top_k, self.normalize, scales)
        h = self.norm.record(scope.child("pre_feedforward_layernorm_2"), x)
        h = ops.experts(h, routes, *self.matrices(scope, x.width), activation="gelu")
        h = self.norm.record(scope.child("post_feedforward_layernorm_2"), h)
        return ops.scale_add(h, 1, residual)


@dataclass(frozen=True)
class Gemma4Layer(DecoderLayer):
    moe: FeedForward | None

    def record(self, scope: Scope, x: Value, embedding: Value | None = None) -> Value:
        """`embedding` is this layer's own, in a model that has those."""

        def norm(name: str, h: Value) -> Value:
            return self.norm.record(scope.child(name), h)

        ops = scope.ops
        h = self.attention.record(scope, norm("input_layernorm", x))
        x = ops.scale_add(norm("post_attention_layernorm", h), 1, x)
        h = self.mlp.record(scope, norm("pre_feedforward_layernorm", x))
        if self.moe:
            h = self.moe.record(scope, x, residual=norm("post_feedforward_layernorm_1", h))
        x = ops.scale_add(norm("post_feedforward_layernorm", h), 1, x)
        if embedding:
            gate = scope.linear({"per_layer_input_gate": embedding.width}, x, bias=False)
            h = ops.gelu_mul(gate, embedding)
            h = scope.linear({"per_layer_projection": x.width}, h, bias=False)
            x = ops.scale_add(norm("post_per_layer_input_norm", h), 1, x)
        return ops.scale_by(x, scope.vector("layer_scalar", 1))


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbeddingDecoder(Decoder):
    per_layer_size: int  # of each layer's embedding
    per_layer_vocab_size: int

    def record_layers(self, model: Scope, x: Value) -> Value:
        embeddings = self._embeddings(model, x).split(*[self.per_layer_size] * len(self.layers))
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, Gemma4Layer)
            x = layer.record(model.of_layer(index), x, embeddings[index])
        return x

    def _embeddings(self, model: Scope, x: Value) -> Value:
        """Records every layer's embedding: a row of a table, plus a projection of the token's."""
        ops = model.ops
        size = self.per_layer_size
        width = len(self.layers) * size
        projected = model.linear({"per_layer_model_projection": width}, x, bias=False)
        projected = ops.scale_add(projected, x.width**-0.5)
        projected = self.norm.record(model.child("per_layer_projection_norm"), projected, size)
        table = ((f"{model.name}.embed_tokens_per_layer.weight", self.per_layer_vocab_size),)
        looked_up = ops.embed(Matrix(table, width, sensitive=True))
        return ops.scale_add(ops.scale_add(looked_up, size**0.5, projected), 0.5**0.5)


def gemma4_text(file: ConfigFile, two_way_kinds: Collection[str] = (SLIDING,)) -> ModelConfig:
    """`two_way_kinds` are the kinds of layer to which use_bidirectional_attention applies."""
    file.defaults(hidden_size=2304, intermediate_size=9216, num_hidden_layers=30)
    file.defaults(num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    file.defaults(tie_word_embeddings=True, sliding_window=512, rope_parameters=_DEFAULT_ROPES)
    file.defaults(hidden_size_per_layer_input=256)
    file.expect("hidden_activation", GELU)
    file.expect("use_bidirectional_attention", "vision")  # among the tokens of a picture only
    norm = read_norm(file)
    size = file.size("intermediate_size")
    wider = 2 * size if file.flag("use_double_wide_mlp") else size  # in layers that store no KV
    moe = _mixture(file, norm)
    layers = [
        Gemma4Layer(attention, GatedMlp(size if attention.cache else wider, "gelu"), norm, moe)
        for attention in _attentions(file, norm, two_way_kinds)
    ]
    model = causal_lm(file, layers, embedding_scale=file.size("hidden_size") ** 0.5)

    decoder = model.decoder
    if file.get("final_logit_softcapping"):
        decoder = replace(decoder, logit_cap=file.number("final_logit_softcapping"))
    if per_layer_size := file.size("hidden_size_per_layer_input", 0, least=0):
        rows = file.size("vocab_size_per_layer_input", 262_144, least=decoder.vocab_size)
        decoder = PerLayerEmbeddingDecoder(
            **vars(decoder), per_layer_size=per_layer_size, per_layer_vocab_size=rows
        )
    return replace(model.with_decoder(decoder), overflows_float16=True)


def gemma4_unified_text(file: ConfigFile) -> ModelConfig:
    file.defaults(sliding_window=1024, hidden_size_per_layer_input=0)
    file.defaults(use_bidirectional_attention="vision")
    return gemma4_text(file, two_way_kinds=(SLIDING, FULL))


def _mixture(file: ConfigFile, norm: RmsNorm) -> Gemma4Moe | None:
    file.get("num_experts")  # which means nothing without the flag
    if not file.flag("enable_moe_block"):
        return None
    experts = file.size("num_experts")
    if (top_k := file.size("top_k_experts")) > experts:
        file.lacks("top_k_experts", f"a number up to its {experts} experts")
    return Gemma4Moe(experts, top_k, file.size("moe_intermediate_size"), norm=norm)


def _attentions(file: ConfigFile, norm: RmsNorm, two_way_kinds: Collection[str]) -> list[Attention]:
    """Returns each layer's attention. The last layer's is always global."""
    file.size("sliding_window")
    windows = [*read_windows(file, lambda layer: (layer + 1) % 6 > 0)[:-1], 0]
    first_shared = layer_count(file) - file.size("num_kv_shared_layers", 0, least=0)
    last_stored = {window: layer for layer, window in enumerate(windows) if layer < first_shared}
    if last_stored.keys() != set(windows):
        file.lacks("num_kv_shared_layers", "a number that leaves each kind of layer some KV")

    attentions = []
    for layer, window in enumerate(windows):
        kind = SLIDING if window else FULL
        attention = _attention(file, norm, layer, kind)
        if file.get("use_bidirectional_attention") and kind in two_way_kinds:
            attention = replace(attention, sees_whole_pictures=True)
        if layer >= first_shared:
            attention = replace(attention, kv_layer=last_stored[window])
        attentions.append(with_window(file, with_attention_bias(file, attention), window))
    return attentions


def _attention(file: ConfigFile, norm: RmsNorm, layer: int, kind: str) -> Gemma4Attention:
    own = _layer_config(file, layer, kind)
    heads = file.size("num_attention_heads")
    kv_heads = own.size("num_key_value_heads", file.size("num_key_value_heads"))
    if heads % kv_heads:
        file.lacks("num_attention_heads", f"a multiple of layer {layer}'s {kv_heads} KV heads")
    head_dim = own.size("head_dim", file.size("head_dim"))
    return Gemma4Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=1.0,
        rope=make_rope(file, ropes_by_kind(file).section(kind), head_dim, partial=False),
        qk_norm=norm,
        value_norm=replace(norm, has_weight=False),
        keys_are_values=kind == FULL and file.flag("attention_k_eq_v"),
    )


def _layer_config(file: ConfigFile, layer: int, kind: str) -> ConfigFile:
    """Returns the sizes that a layer has of its own, from either spelling."""
    name = "per_layer_config in config.json"
    if file.get("per_layer_config") is not None:
        by_number = {
            str(k).lstrip("0") or "0": v for k, v in file.section("per_layer_config").items()
        }
        own = ConfigFile(by_number, name).section(str(layer))
        if own.keys() - {"head_dim", "num_key_value_heads"}:
            file.refuse("per_layer_config")
        return ConfigFile(own, name)
    if kind == SLIDING:
        return ConfigFile({})
    kv_heads = file.get("num_global_key_value_heads") if file.flag("attention_k_eq_v") else None
    head_dim = file.size("global_head_dim", 512)
    return ConfigFile({"head_dim": head_dim, "num_key_value_heads": kv_heads})
