"""A causal language model: token ids in, and a sampled token out."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from engine.graph.program import Matrix, Program, Value
from engine.graph.recorder import Ops
from engine.models.blocks import Attention, DecoderLayer, Features, RmsNorm, Scope
from engine.models.rope import Rope
from kvrelay.v1.prefill_pb2 import PromptPicture

EMBEDDINGS = "model.embed_tokens"
LM_HEAD = "lm_head"


@dataclass(frozen=True, kw_only=True)
class Decoder:
    vocab_size: int
    hidden_size: int
    layers: tuple[DecoderLayer, ...]
    norm: RmsNorm  # after the last layer
    embedding_scale: float = 1
    logit_scale: float = 1
    logit_cap: float = 0  # that tanh keeps the logits within, or 0 for none
    takes_features: bool = False  # of pictures. Only a prefill node's decoder does
    feature_row_id: int | None = None  # looked up in the rows of features, if not their own token
    deepstack: int = 0  # how many of the first layers are each followed by more features

    # The checkpoint's names.
    prefix: str = ""  # before all of them
    trunk: str = "model"  # the module that has the layers and the last norm
    embeddings: str = EMBEDDINGS
    head: str = LM_HEAD  # the output layer, which is tied if it has the embeddings' name

    @property
    def attentions(self) -> list[Attention]:
        """The layers' attention blocks, without any mixers of other kinds."""
        mixers = (layer.attention for layer in self.layers)
        return [mixer for mixer in mixers if isinstance(mixer, Attention)]

    def record(self) -> Program:
        """Records the program, whose output is the logits of the sampled rows."""
        attention = self.attentions[0]
        kinds = [layer.attention.cache for layer in self.layers]
        ops = Ops(kinds, attention.kv_heads, attention.head_dim)
        x = self.record_norm(ops, ops.sample_rows(self.record_trunk(ops)))
        x = _scaled(ops, x, self.logit_scale)  # here, since x is far narrower than the logits
        logits = ops.linear(x, self._vocabulary(self.head))
        if self.logit_cap:
            logits = ops.soft_cap(logits, self.logit_cap)
        ops.sample(logits)
        return ops.finish(logits)

    def record_trunk(self, ops: Ops) -> Value:
        """Records all from the token ids to the last layer's result."""
        ropes = dict.fromkeys(layer.attention.rope for layer in self.layers if layer.attention.rope)
        angles = {rope: self.record_angles(ops, rope) for rope in ropes}
        features = self._feature_inputs(ops) if self.takes_features else None
        model = Scope(ops, f"{self.prefix}{self.trunk}", angles, features=features)

        x = _scaled(ops, ops.embed(self._vocabulary(self.embeddings)), self.embedding_scale)
        if features:
            x = ops.add_features(x, features.embeddings, features.mask, replaces=True)
        return self.record_layers(model, x)

    def record_angles(self, ops: Ops, rope: Rope) -> Value:
        return ops.rope_angles(list(rope.frequencies), rope.magnitude)

    def record_norm(self, ops: Ops, x: Value) -> Value:
        return self.norm.record(Scope(ops, f"{self.prefix}{self.trunk}.norm", {}), x)

    def record_layers(self, model: Scope, x: Value) -> Value:
        for index, layer in enumerate(self.layers):
            x = layer.record(model.of_layer(index), x)
            if (features := model.features) and index < self.deepstack:
                added = features.after_layers[index]
                x = model.ops.add_features(x, added, features.mask, replaces=False)
        return x

    def row_inputs(
        self, tokens: Sequence[int], pictures: Sequence[PromptPicture], rows: range
    ) -> list[Tensor]:
        """Returns [row, width] for each input of the program but the features and their mask.

        `tokens` and `pictures` are the whole prompt's, and `rows` the pass's positions.
        """
        return []

    def _feature_inputs(self, ops: Ops) -> Features:
        widths = [self.hidden_size] * (1 + self.deepstack)
        embeddings, *after_layers = ops.input(sum(widths)).split(*widths)
        return Features(ops.input(1), embeddings, after_layers)

    def _vocabulary(self, name: str) -> Matrix:
        parts = ((f"{self.prefix}{name}.weight", self.vocab_size),)
        return Matrix(parts, self.hidden_size, sensitive=True)


def _scaled(ops: Ops, x: Value, factor: float) -> Value:
    return x if factor == 1 else ops.scale_add(x, factor)
