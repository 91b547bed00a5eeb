"""SigLIP's vision transformer, which several families put their own projector after."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from engine.graph.program import Program, Table, Value
from engine.models.blocks import Scope
from engine.models.config_file import ConfigFile
from engine.models.encoders.blocks import (
    EncoderLayer,
    GeluMlp,
    LayerNorm,
    SelfAttention,
    read_heads,
)
from engine.models.vision.blocks import CHANNELS, patches_of


@dataclass(frozen=True, kw_only=True)
class Siglip:
    """Takes a tile's patches and their positions, and gives a row for each patch."""

    module: str  # in the checkpoint
    hidden_size: int
    patch_size: int
    side: int  # of a tile, in patches
    layer: EncoderLayer
    layers: int
    has_last_norm: bool = True
    has_padding: bool = False  # if set, a last input counts the patches before those of padding

    @classmethod
    def read(cls, file: ConfigFile, module: str) -> Self:
        """Reads a vision_config, which has been given its family's defaults."""
        file.expect("num_channels", CHANNELS)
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
        layer = self.layer
        ops = layer.attention.recorder()
        model = Scope(ops, self.module, {})
        x = self.record_embeddings(model.child("embeddings"))
        if self.has_padding:
            layer = replace(layer, attention=replace(layer.attention, key_counts=ops.input(1)))
        for index in range(self.layers):
            x = layer.record(model.child("encoder").of_layer(index), x)
        if self.has_last_norm:
            x = layer.norm.record(model.child("post_layernorm"), x)
        return ops.finish(x)

    def record_embeddings(self, scope: Scope) -> Value:
        """The convolution's windows do not overlap, so it is a linear of each patch."""
        patches = scope.ops.input(CHANNELS * self.patch_size**2)
        x = scope.linear({"patch_embedding": self.hidden_size}, patches, bias=True)
        table = Table(f"{scope.name}.position_embedding.weight", (self.side**2, self.hidden_size))
        return scope.ops.add_rows(x, table, scope.ops.input(1))

    def inputs(self, tile: Tensor) -> list[Tensor]:
        """Returns the program's inputs for a tile of [channel, height, width]."""
        patches = patches_of(tile, self.patch_size).reshape(self.side**2, -1)
        return [patches, torch.arange(len(patches))[:, None]]
