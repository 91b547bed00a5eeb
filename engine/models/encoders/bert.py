"""BERT, RoBERTa and XLM-R learn an embedding for each position. MPNet adds a bias by distance."""

import math
from dataclasses import dataclass, replace

import numpy as np

from engine.graph.batch import Batch
from engine.graph.program import Program, Table
from engine.models.blocks import Scope
from engine.models.common import layer_count
from engine.models.config_file import ConfigFile
from engine.models.encoders.blocks import (
    EncoderLayer,
    GeluMlp,
    LayerNorm,
    SelfAttention,
    read_heads,
)
from engine.models.encoders.encoder import Ids, head_linear, word_embeddings
from kvrelay.internal.checkpoint.task import EncoderSpec

# Of MPNet's bias. Half of the buckets are for each direction, and half of those for one distance.
_BUCKETS = 32
_FARTHEST = 128


@dataclass(frozen=True, kw_only=True)
class Bert:
    spec: EncoderSpec
    vocab_size: int
    hidden_size: int
    position_rows: int
    token_types: int
    layer: EncoderLayer
    num_layers: int
    classifier: tuple[str, str]  # the modules before and after its tanh
    pad_token: int | None = None  # if set, positions are numbered from its id plus one

    @property
    def max_positions(self) -> int:
        return self.position_rows - (0 if self.pad_token is None else self.pad_token + 1)

    def record(self) -> Program:
        ops = self.layer.attention.recorder()
        model = Scope(ops, "model", {})
        embeddings = model.child("embeddings")
        words = f"{embeddings.name}.word_embeddings"
        x = ops.embed(word_embeddings(words, self.vocab_size, self.hidden_size))
        for module, rows in self._tables.items():
            table = Table(f"{embeddings.name}.{module}.weight", (rows, self.hidden_size))
            x = ops.add_rows(x, table, ops.input(1))
        x = self.layer.norm.record(embeddings.child("LayerNorm"), x)

        averages = self.spec.pooling == "mean"
        for index in range(self.num_layers):
            sampled_only = not averages and index == self.num_layers - 1
            x = self.layer.record(model.child(f"encoder.layer.{index}"), x, sampled_only)
        if averages:
            x = ops.mean_rows(x)
        if self.spec.task == "score":
            x = ops.tanh(head_linear(ops, self.classifier[0], x, self.hidden_size))
            x = head_linear(ops, self.classifier[1], x, 1)
        return ops.finish(x)

    def inputs(self, batch: Batch, token_types: Ids) -> list[Ids]:
        positions = self._position_ids(batch)
        return [positions, token_types] if self.token_types else [positions]

    @property
    def _tables(self) -> dict[str, int]:
        """The embeddings that are added to a word's, with their rows, in the order of `inputs`."""
        types = {"token_type_embeddings": self.token_types} if self.token_types else {}
        return {"position_embeddings": self.position_rows} | types

    def _position_ids(self, batch: Batch) -> Ids:
        """Numbers each sequence's tokens. RoBERTa skips the padding token, even within a text."""
        firsts = np.repeat(batch.starts[:-1], np.diff(batch.starts))
        if self.pad_token is None:
            return np.arange(len(batch)) - firsts
        is_counted = batch.tokens != self.pad_token
        before = np.cumsum(is_counted) - is_counted
        return np.where(is_counted, self.pad_token + 1 + before - before[firsts], self.pad_token)


def bert(file: ConfigFile, spec: EncoderSpec) -> Bert:
    file.expect("hidden_act", "gelu")
    file.expect("position_embedding_type", "absolute")
    heads, head_dim = read_heads(file)
    qkv = tuple(f"attention.self.{name}" for name in ("query", "key", "value"))
    layer = EncoderLayer(
        attention=SelfAttention(
            heads=heads, head_dim=head_dim, qkv=qkv, output="attention.output.dense"
        ),
        mlp=GeluMlp(
            size=file.size("intermediate_size"), up="intermediate.dense", down="output.dense"
        ),
        norm=LayerNorm(file.number("layer_norm_eps", 1e-12)),
        attention_norm="attention.output.LayerNorm",
        mlp_norm="output.LayerNorm",
        norm_first=False,
    )
    return Bert(
        spec=spec,
        vocab_size=file.size("vocab_size"),
        hidden_size=file.size("hidden_size"),
        position_rows=file.size("max_position_embeddings", 512),
        token_types=file.size("type_vocab_size", 2),
        layer=layer,
        num_layers=layer_count(file),
        classifier=("model.pooler.dense", "classifier"),
    )


def roberta(file: ConfigFile, spec: EncoderSpec) -> Bert:
    return replace(
        bert(file, spec),
        classifier=("classifier.dense", "classifier.out_proj"),
        pad_token=file.size("pad_token_id", 1, least=0),
    )


def mpnet(file: ConfigFile, spec: EncoderSpec) -> Bert:
    file.expect("relative_attention_num_buckets", _BUCKETS)
    model = roberta(file, spec)
    attention = model.layer.attention
    buckets = tuple(_bucket(distance) for distance in range(-_FARTHEST, _FARTHEST + 1))
    name = "model.encoder.relative_attention_bias.weight"
    attention = replace(
        attention,
        qkv=tuple(f"attention.attn.{each}" for each in "qkv"),
        output="attention.attn.o",
        distance_bias=Table(name, (_BUCKETS, attention.heads), buckets),
    )
    layer = replace(model.layer, attention=attention, attention_norm="attention.LayerNorm")
    return replace(model, layer=layer, token_types=0, pad_token=1)


def _bucket(distance: int) -> int:
    """Returns the bias's row for a key that lies so far before its query."""
    half = _BUCKETS // 2
    exact = half // 2
    bucket = abs(distance)
    if bucket >= exact:  # the buckets widen in even ratios
        bucket = exact + int(exact * math.log2(bucket / exact) / math.log2(_FARTHEST / exact))
    return min(bucket, half - 1) + (half if distance < 0 else 0)
