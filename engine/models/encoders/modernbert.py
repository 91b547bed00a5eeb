"""ModernBERT has rotary positions, gated MLPs, and local attention in two layers of three."""

from dataclasses import dataclass, replace

from engine.graph.batch import Batch
from engine.graph.program import Program
from engine.models.blocks import Scope
from engine.models.common import FULL, SLIDING, read_windows
from engine.models.config_file import ConfigFile
from engine.models.encoders.blocks import (
    EncoderLayer,
    GeluMlp,
    LayerNorm,
    SelfAttention,
    read_heads,
)
from engine.models.encoders.encoder import Ids, head_linear, word_embeddings
from engine.models.rope import Rope, make_rope
from kvrelay.internal.checkpoint.task import EncoderSpec


@dataclass(frozen=True, kw_only=True)
class ModernBert:
    spec: EncoderSpec
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[EncoderLayer, ...]
    classifier_bias: bool
    token_types: int = 0

    def record(self) -> Program:
        attention = self.layers[0].attention
        norm = self.layers[0].norm
        ops = attention.recorder()
        ropes = dict.fromkeys(each.attention.rope for each in self.layers)
        angles = {r: ops.rope_angles(list(r.frequencies), r.magnitude) for r in ropes if r}
        model = Scope(ops, "model", angles)

        words = "model.embeddings.tok_embeddings"
        x = ops.embed(word_embeddings(words, self.vocab_size, self.hidden_size))
        x = norm.record(model.child("embeddings.norm"), x)
        averages = self.spec.pooling == "mean"
        for index, layer in enumerate(self.layers):
            sampled_only = not averages and index == len(self.layers) - 1
            x = layer.record(model.child(f"layers.{index}"), x, sampled_only)
        x = norm.record(model.child("final_norm"), x)
        if averages:
            x = ops.mean_rows(x)
        if self.spec.task == "score":
            x = head_linear(ops, "head.dense", x, self.hidden_size, self.classifier_bias)
            x = norm.record(replace(model, name="head.norm"), ops.gelu(x))
            x = head_linear(ops, "classifier", x, 1)
        return ops.finish(x)

    def inputs(self, batch: Batch, token_types: Ids) -> list[Ids]:
        return []


def modernbert(file: ConfigFile, spec: EncoderSpec) -> ModernBert:
    file.expect("hidden_activation", "gelu")
    file.expect("classifier_activation", "gelu")
    file.get("position_embedding_type")  # checkpoints say "absolute", and the model ignores it
    file.defaults(max_position_embeddings=8192)
    file.defaults(context_limit=file.size("max_position_embeddings"))
    mlp = GeluMlp(
        size=file.size("intermediate_size"),
        up="mlp.Wi",
        down="mlp.Wo",
        bias=file.flag("mlp_bias"),
        gated=True,
    )
    layers = [
        EncoderLayer(
            attention=attention,
            mlp=mlp,
            norm=LayerNorm(file.number("norm_eps", 1e-5), file.flag("norm_bias")),
            attention_norm="attn_norm" if index else None,  # the embeddings have just had one
            mlp_norm="mlp_norm",
            norm_first=True,
        )
        for index, attention in enumerate(_attentions(file))
    ]
    return ModernBert(
        spec=spec,
        vocab_size=file.size("vocab_size"),
        hidden_size=file.size("hidden_size"),
        max_positions=file.size("max_position_embeddings"),
        layers=tuple(layers),
        classifier_bias=file.flag("classifier_bias"),
    )


def _attentions(file: ConfigFile) -> list[SelfAttention]:
    """Returns each layer's attention, which is global or local."""
    heads, head_dim = read_heads(file)
    ropes = ConfigFile(file.section("rope_parameters"), "rope_parameters in config.json")

    def rope(kind: str, theta: float) -> Rope:
        parameters = {"rope_theta": theta} | ropes.section(kind) | file.section("rope_scaling")
        return make_rope(file, parameters, head_dim, partial=False)

    full = SelfAttention(
        heads=heads,
        head_dim=head_dim,
        qkv=("attn.Wqkv",),
        output="attn.Wo",
        bias=file.flag("attention_bias"),
        rope=rope(FULL, file.number("global_rope_theta", 160_000)),
    )
    each_way = file.size("local_attention", 128, least=2) // 2
    local_rope = rope(SLIDING, file.number("local_rope_theta", 10_000))
    local = replace(full, rope=local_rope, window=each_way + 1)

    every = file.size("global_attn_every_n_layers", 3)
    file.defaults(sliding_window=each_way)
    windows = read_windows(file, lambda layer: layer % every > 0)
    return [local if window else full for window in windows]
