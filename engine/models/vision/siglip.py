"""SigLIP's vision transformer, which several families put their own projector after."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from engine.graph.program import Program, Table, Value
from engine.graph.recorder import Ops
from engine.models.blocks import Scope
from engine.models.config_file import ConfigFile
from engine.models.encoders.blocks import (
    EncoderLayer,
    GeluMlp,
    LayerNorm,
    SelfAttention,
    read_heads,
)

_CHANNELS = 3


@dataclass(frozen=True, kw_only=True)
class Siglip:
    """Takes a tile's patches and their positions, and gives a row for each patch."""

    module: str  # in the checkpoint
    hidden_size: int
    patch_size: int
    side: int  # of a tile, in patches
    layer: EncoderLayer
    layers: int

    @classmethod
    def read(cls, file: ConfigFile, module: str) -> Self:
        """Reads a vision_config, which has been given its family's defaults."""
        file.expect("num_channels", _CHANNELS)
        file.expect("hidden_act", "gelu_pytorch_tanh", "gelu")
        approximate = file.get("hidden_act") != "gelu"
        heads, head_dim = read_heads(file)
        qkv = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        size = file.size("intermediate_size")
        layer = EncoderLayer(
            attention=SelfAttention(
                heads=heads, head_dim=head_dim, qkv=qkv, output="self_attn.out_proj"
            ),
            mlp=GeluMlp(size=size, up="mlp.fc1", down="mlp.fc2", approximate=approximate),
            norm=LayerNorm(file.number("layer_norm_eps", 1e-6)),
            attention_norm="layer_norm1",
            mlp_norm="layer_norm2",
            norm_first=True,
        )
        return cls(
            module=module,
            hidden_size=file.size("hidden_size"),
            patch_size=file.size("patch_size"),
            side=file.size("image_size") // file.size("patch_size"),
            layer=layer,
            layers=file.size("num_hidden_layers"),
        )

    def record(self) -> Program:
        attention = self.layer.attention
        ops = Ops(0, attention.heads, attention.head_dim)
        model = Scope(ops, self.module, {})
        x = self.record_embeddings(model.child("embeddings"))
        for index in range(self.layers):
            x = self.layer.record(model.child("encoder").of_layer(index), x)
        return ops.finish(self.layer.norm.record(model.child("post_layernorm"), x))

    def record_embeddings(self, scope: Scope) -> Value:
        """The convolution's windows do not overlap, so it is a linear of each patch."""
        patches = scope.ops.input(_CHANNELS * self.patch_size**2)
        x = scope.linear({"patch_embedding": self.hidden_size}, patches, bias=True)
        table = Table(f"{scope.name}.position_embedding.weight", (self.side**2, self.hidden_size))
        return scope.ops.add_rows(x, table, scope.ops.input(1))

    def inputs(self, tile: Tensor) -> list[Tensor]:
        """Returns the program's inputs for a tile of [channel, height, width]."""
        size = self.patch_size
        windows = tile.unfold(1, size, size).unfold(2, size, size)  # [channel, row, column, y, x]
        patches = windows.permute(1, 2, 0, 3, 4).reshape(self.side**2, -1)
        return [patches, torch.arange(len(patches))[:, None]]
