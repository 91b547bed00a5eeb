"""A language model that embeds or scores, such as Qwen3-Embedding or Qwen3-Reranker."""

from dataclasses import dataclass
from typing import NoReturn

from engine.graph.batch import Batch
from engine.graph.program import Program, Value, Vector
from engine.graph.recorder import Ops
from engine.models.decoder import Decoder
from engine.models.encoders.encoder import Ids, head_linear
from kvrelay.internal.checkpoint.task import EncoderSpec
from kvrelay.internal.errors import SetupError

SCORE = "score"  # a classifier's module, or the output layer's row for "yes" less that for "no"


@dataclass(frozen=True)
class PooledDecoder:
    decoder: Decoder
    spec: EncoderSpec
    max_positions: int
    token_types: int = 0

    @property
    def vocab_size(self) -> int:
        return self.decoder.vocab_size

    def record(self) -> Program:
        attention = self.decoder.attentions[0]
        if len(self.decoder.attentions) < len(self.decoder.layers):
            _refuse("recurrent layers")
        if len({(each.kv_heads, each.head_dim) for each in self.decoder.attentions}) > 1:
            _refuse("heads of several shapes")
        ops = _UncachedOps(attention.kv_heads, attention.head_dim)
        x = self.decoder.record_trunk(ops)
        if self.spec.pooling == "mean":
            x = ops.mean_rows(self.decoder.record_norm(ops, x))
        else:
            x = self.decoder.record_norm(ops, ops.sample_rows(x))
        if self.spec.yes_no_ids:
            x = ops.scale_add(x, self.decoder.logit_scale)
        if self.spec.task == "score":
            x = head_linear(ops, SCORE, x, 1, bias=False)
        return ops.finish(x)

    def inputs(self, batch: Batch, token_types: Ids) -> list[Ids]:
        return []


class _UncachedOps(Ops):
    """Records a decoder's blocks without a KV cache, since every input comes whole."""

    def __init__(self, kv_heads: int, head_dim: int) -> None:
        super().__init__(0, kv_heads, head_dim)
        self._kv: dict[int, tuple[Value, Value]] = {}

    def store_kv(self, keys: Value, values: Value, layer: int) -> None:
        self._kv[layer] = keys, values

    def attention(
        self,
        queries: Value,
        layer: int,
        scale: float,
        window: int = 0,
        chunked: bool = False,
        sinks: Vector | None = None,
        both_ways: Value | None = None,  # which only a decoder that takes pictures gives
    ) -> Value:
        if chunked or sinks:
            _refuse("attention in chunks" if chunked else "attention sinks")
        return self.self_attention(queries, *self._kv[layer], scale, window, causal=True)


def _refuse(feature: str) -> NoReturn:
    raise SetupError(f"A model with {feature} can only generate, and not embed or score.")
