"""gpt-oss: attention with sinks, a window in every other layer, and clamped experts with biases."""

from engine.graph.program import Value, Vector
from engine.models.blocks import Attention, DecoderLayer, Scope, SparseMoe
from engine.models.common import (
    causal_lm,
    expert_counts,
    read_attention,
    read_mlp,
    read_norm,
    read_windows,
    with_attention_bias,
    with_window,
)
from engine.models.config import ModelConfig
from engine.models.config_file import ConfigFile

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class SinkAttention(Attention):
    """Each head has a learned score that belongs to no token, so it may attend to nothing."""

    def attend(self, scope: Scope, queries: Value) -> Value:
        sinks = scope.vector("sinks", self.heads)
        return scope.ops.attention(queries, scope.layer, self.scale, self.window, sinks=sinks)


class GptOssMoe(SparseMoe):
    router = "router"

    def route(self, scope: Scope, x: Value) -> Value:
        logits = self.router_logits(scope, x, scope.vector("router.bias", self.experts))
        return scope.ops.route(logits, self.top_k, normalize=True)

    def mix(self, scope: Scope, x: Value, routes: Value) -> Value:
        return scope.ops.experts(
            x,
            routes,
            *self.matrices(scope, x.width),
            activation="clamped_swiglu",
            gate_up_bias=self._biases(scope, self.size, "gate_proj", "up_proj"),
            down_bias=self._biases(scope, x.width, "down_proj"),
        )

    def _biases(self, scope: Scope, size: int, *projections: str) -> Vector:
        experts = (f"{scope.name}.experts.{index}" for index in range(self.experts))
        return Vector(tuple((f"{e}.{each}.bias", size) for e in experts for each in projections))


def gpt_oss(file: ConfigFile) -> ModelConfig:
    file.defaults(num_key_value_heads=8, head_dim=64, attention_bias=True, sliding_window=128)
    file.defaults(rms_norm_eps=1e-5, rope_theta=150_000, rope_parameters=_DEFAULT_ROPE)
    file.expect("swiglu_limit", 7)
    file.expect("swiglu_alpha", 1.702)
    attention = SinkAttention(**vars(with_attention_bias(file, read_attention(file))))
    moe = GptOssMoe(*expert_counts(file, 128, 4), read_mlp(file).size)
    layers = [
        DecoderLayer(with_window(file, attention, window), moe, read_norm(file))
        for window in read_windows(file, lambda layer: layer % 2 == 0)
    ]
    return causal_lm(file, layers)
