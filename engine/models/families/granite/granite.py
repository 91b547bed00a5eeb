"""Granite 3, which is Llama with four multipliers, and Granite-MoE, whose experts are stacked."""

from dataclasses import dataclass, replace

from engine.graph.program import Matrix, Value
from engine.models.blocks import DecoderLayer, FeedForward, Scope, SparseMoe
from engine.models.common import (
    causal_lm,
    expert_counts,
    layer_count,
    read_attention,
    read_mlp,
    read_norm,
    with_attention_bias,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile


@dataclass(frozen=True)
class GraniteLayer(DecoderLayer):
    """Scales each block's result before it joins the residual stream."""

    residual_scale: float

    def record(self, scope: Scope, x: Value) -> Value:
        h = self.norm.record(scope.child("input_layernorm"), x)
        x = scope.ops.scale_add(self.attention.record(scope, h), self.residual_scale, x)
        h = self.norm.record(scope.child("post_attention_layernorm"), x)
        return scope.ops.scale_add(self.mlp.record(scope, h), self.residual_scale, x)


class GraniteMoe(SparseMoe):
    """Its experts are slices of two tensors."""

    module = "block_sparse_moe"
    router = "router.layer"

    def expert(self, name: str, index: int, hidden_size: int) -> tuple[Matrix, Matrix]:
        gate_up = Matrix(
            ((f"{name}.input_linear.weight", 2 * self.size),), hidden_size, index=index
        )
        down = Matrix(((f"{name}.output_linear.weight", hidden_size),), self.size, index=index)
        return gate_up, down


def granite(file: ConfigFile) -> ModelConfig:
    return _model(file, replace(read_mlp(file), bias=file.flag("mlp_bias")))


def granite_moe(file: ConfigFile) -> ModelConfig:
    file.expect("mlp_bias", False)
    experts, top_k = expert_counts(file, 8, 2)
    return _model(file, GraniteMoe(experts, top_k, read_mlp(file).size))


def _model(file: ConfigFile, mlp: FeedForward) -> ModelConfig:
    attention = with_attention_bias(file, read_attention(file))
    attention = replace(attention, scale=file.number("attention_multiplier", 1))
    layer = GraniteLayer(attention, mlp, read_norm(file), file.number("residual_multiplier", 1))
    return causal_lm(
        file,
        [layer] * layer_count(file),
        embedding_scale=file.number("embedding_multiplier", 1),
        logit_scale=1 / file.number("logits_scaling", 1),
    )
