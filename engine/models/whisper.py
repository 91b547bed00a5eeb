"""Whisper: an encoder of 30 s of sound, and a decoder that attends to its output.

It has four programs. `stem` and `encode` turn a spectrogram into the encoder's states. `project`
turns those into every decoder layer's cross-attention KV, and `decode` takes tokens.

The cache has two groups of as many layers: the decoder's own KV, and then that of cross-attention.
"""

from dataclasses import dataclass
from typing import Any

from engine.graph.program import Matrix, Program, Table, Value, Vector
from engine.graph.recorder import Ops
from engine.models.blocks import Scope
from engine.models.config import DECODE, ENCODE, ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.encoders.blocks import EncoderLayer, GeluMlp, LayerNorm, SelfAttention
from kvrelay.internal.checkpoint.speech import PIECE_POSITIONS
from kvrelay.internal.errors import SetupError

STEM = "stem"
PROJECT = "project"
TAPS = 3  # of both convolutions

_NORM = LayerNorm(1e-5)


@dataclass(frozen=True, kw_only=True)
class Stack:
    """The sizes of the encoder, or of the decoder."""

    width: int
    layers: int
    heads: int
    mlp: GeluMlp

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class Stem:
    """The first convolution. A row has one frame's window, as [mel, tap]."""

    stack: Stack
    mel_bins: int

    def record(self) -> Program:
        ops = Ops(0, self.stack.heads, self.stack.head_dim)
        windows = ops.input(self.mel_bins * TAPS)
        return ops.finish(_convolution(ops, "conv1", windows, self.stack.width))


@dataclass(frozen=True)
class SoundEncoder:
    """Its inputs are windows of the stem's output, as [channel, tap], and their positions."""

    stack: Stack

    def record(self) -> Program:
        stack = self.stack
        ops = Ops(0, stack.heads, stack.head_dim)
        model = Scope(ops, "model.encoder", {})
        x = _convolution(ops, "conv2", ops.input(stack.width * TAPS), stack.width)
        x = _add_positions(model, x, PIECE_POSITIONS)
        layer = EncoderLayer(
            attention=SelfAttention(
                heads=stack.heads,
                head_dim=stack.head_dim,
                qkv=tuple(f"self_attn.{each}_proj" for each in "qkv"),
                output="self_attn.out_proj",
            ),
            mlp=stack.mlp,
            norm=_NORM,
            attention_norm="self_attn_layer_norm",
            mlp_norm="final_layer_norm",
            norm_first=True,
        )
        for index in range(stack.layers):
            x = layer.record(model.of_layer(index), x)
        return ops.finish(_NORM.record(model.child("layer_norm"), x))


@dataclass(frozen=True)
class CrossProjection:
    """Its input is the encoder's states. All that it gives is in the cache."""

    stack: Stack

    def record(self) -> Program:
        stack = self.stack
        ops = Ops(2 * stack.layers, stack.heads, stack.head_dim)
        model = Scope(ops, "model.decoder", {})
        states = ops.input(stack.width)
        for index in range(stack.layers):
            keys, values = _projections(model.of_layer(index).child("encoder_attn"), "kv", states)
            ops.store_kv(keys, values, stack.layers + index)
        return ops.finish(states)


@dataclass(frozen=True, kw_only=True)
class TextDecoder:
    """Its input is the tokens' positions, and its output the logits of the sampled rows."""

    stack: Stack
    vocab_size: int
    max_positions: int
    is_tied: bool

    def record(self) -> Program:
        stack = self.stack
        ops = Ops(2 * stack.layers, stack.heads, stack.head_dim)
        model = Scope(ops, "model.decoder", {})
        embeddings = self._vocabulary("model.decoder.embed_tokens")
        x = _add_positions(model, ops.embed(embeddings), self.max_positions)
        for index in range(stack.layers):
            x = self._record_layer(model.of_layer(index), x)
        x = _NORM.record(model.child("layer_norm"), ops.sample_rows(x))
        logits = ops.linear(x, embeddings if self.is_tied else self._vocabulary("proj_out"))
        ops.sample(logits)
        return ops.finish(logits)

    def _record_layer(self, layer: Scope, x: Value) -> Value:
        ops = layer.ops
        scale = self.stack.head_dim**-0.5

        normed = _NORM.record(layer.child("self_attn_layer_norm"), x)
        queries, keys, values = _projections(layer.child("self_attn"), "qkv", normed)
        ops.store_kv(keys, values, layer.layer)
        mixed = ops.attention(queries, layer.layer, scale)
        x = layer.linear({"self_attn.out_proj": x.width}, mixed, bias=True, residual=x)

        normed = _NORM.record(layer.child("encoder_attn_layer_norm"), x)
        (queries,) = _projections(layer.child("encoder_attn"), "q", normed)
        mixed = ops.cross_attention(
            queries, self.stack.layers + layer.layer, scale, PIECE_POSITIONS
        )
        x = layer.linear({"encoder_attn.out_proj": x.width}, mixed, bias=True, residual=x)

        normed = _NORM.record(layer.child("final_layer_norm"), x)
        return self.stack.mlp.record(layer, normed, residual=x)

    def _vocabulary(self, name: str) -> Matrix:
        return Matrix(((f"{name}.weight", self.vocab_size),), self.stack.width, sensitive=True)


def _convolution(ops: Ops, module: str, windows: Value, channels: int) -> Value:
    name = f"model.encoder.{module}"
    weight = Matrix(((f"{name}.weight", channels),), windows.width, sensitive=True)
    return ops.gelu(ops.linear(windows, weight, Vector(((f"{name}.bias", channels),))))


def _add_positions(model: Scope, x: Value, count: int) -> Value:
    table = Table(f"{model.name}.embed_positions.weight", (count, x.width))
    return model.ops.add_rows(x, table, model.ops.input(1))


def _projections(attention: Scope, letters: str, x: Value) -> list[Value]:
    """Records some of q_proj, k_proj and v_proj as one linear."""
    sizes = {f"{letter}_proj": x.width for letter in letters}
    return attention.linear(sizes, x, bias=True).split(*sizes.values())


def read_whisper_config(raw: dict[str, Any]) -> ModelConfig:
    """Reads the content of config.json, or raises SetupError if it cannot be served."""
    if raw.get("quantization_config"):
        raise SetupError(
            "Quantised checkpoints of Whisper are not supported. "
            "Give the original one, with --quantization int8."
        )
    file = ConfigFile(raw)
    file.expect("activation_function", "gelu")
    file.expect("scale_embedding", False)
    file.expect("max_source_positions", PIECE_POSITIONS)
    file.refuse_unread(is_encoder_decoder=True)
    encoder = _read_stack(file, "encoder")
    decoder = TextDecoder(
        stack=_read_stack(file, "decoder"),
        vocab_size=file.size("vocab_size"),
        max_positions=file.size("max_target_positions", 448, least=16),
        is_tied=file.flag("tie_word_embeddings", True),
    )
    # OpenAI's weights are float16, even where they are saved as float32.
    is_bfloat16 = (raw.get("dtype") or raw.get("torch_dtype")) == "bfloat16"
    return ModelConfig(
        networks={
            STEM: Stem(encoder, file.size("num_mel_bins", 80)),
            ENCODE: SoundEncoder(encoder),
            PROJECT: CrossProjection(decoder.stack),
            DECODE: decoder,
        },
        max_positions=decoder.max_positions,
        saved_dtype="bfloat16" if is_bfloat16 else "float16",
    )


def _read_stack(file: ConfigFile, side: str) -> Stack:
    stack = Stack(
        width=file.size("d_model"),
        layers=file.size(f"{side}_layers"),
        heads=file.size(f"{side}_attention_heads"),
        mlp=GeluMlp(size=file.size(f"{side}_ffn_dim"), up="fc1", down="fc2"),
    )
    if stack.width % stack.heads:
        raise SetupError(f"In config.json, {side}_attention_heads must divide d_model.")
    return stack
