"""What Qwen's towers have in common.

Their rows are in squares of patches, each of which becomes one token. So merging a square's
patches only widens the rows.
"""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from engine.graph.program import Program, Value
from engine.graph.recorder import Ops
from engine.models.blocks import GatedMlp, RmsNorm, Scope
from engine.models.config_file import ConfigFile
from engine.models.encoders.blocks import (
    EncoderLayer,
    GeluMlp,
    LayerNorm,
    SelfAttention,
    read_heads,
)
from engine.models.vision.blocks import (
    CHANNELS,
    RowWise,
    axial_angles,
    coordinates,
    patches_of,
    read_axial_rope,
    squares_of,
)

MODULE = "visual"
PATCHES = "patches"  # the program that embeds them
EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class Patching:
    """Cuts a picture into patches, and embeds them."""

    size: int
    frames: int  # of a video in a patch. A picture is repeated to fill them
    merged: int  # the side, in patches, of the square that becomes one token
    hidden_size: int
    bias: bool

    @classmethod
    def read(cls, file: ConfigFile, *, bias: bool) -> Self:
        file.expect("in_channels", CHANNELS)
        return cls(
            size=file.size("patch_size"),
            frames=file.size("temporal_patch_size", 2),
            merged=file.size("spatial_merge_size", 2),
            hidden_size=file.size("hidden_size"),
            bias=bias,
        )

    @property
    def network(self) -> RowWise:
        return RowWise(CHANNELS * self.frames * self.size**2, self._embed)

    @property
    def square_width(self) -> int:
        return self.merged**2 * self.hidden_size

    def grid_shape(self, pixels: Tensor) -> tuple[int, int]:
        """Returns the rows and columns of a picture's patches."""
        return pixels.shape[1] // self.size, pixels.shape[2] // self.size

    def patches(self, pixels: Tensor) -> Tensor:
        """Returns the network's input, as [square, patch, width]."""
        squares = squares_of(patches_of(pixels, self.size), self.merged)
        return squares[:, :, :, None].expand(-1, -1, -1, self.frames, -1, -1).flatten(2)

    def positions(self, pixels: Tensor) -> Tensor:
        """Returns each patch's row and column, as [square, patch, axis]."""
        return squares_of(coordinates(*self.grid_shape(pixels)), self.merged)

    def _embed(self, ops: Ops, patches: Value) -> Value:
        scope = Scope(ops, f"{MODULE}.patch_embed", {})
        return scope.linear({"proj": self.hidden_size}, patches, self.bias)


@dataclass(frozen=True)
class Blocks:
    """Some consecutive layers, as one program. Its inputs are the rows and their angles."""

    layer: EncoderLayer
    indices: range

    @property
    def name(self) -> str:
        return f"layers {self.indices[0]}-{self.indices[-1]}"

    def record(self) -> Program:
        attention = self.layer.attention
        assert attention.rope
        ops = attention.recorder()
        x = ops.input(attention.heads * attention.head_dim)
        scope = Scope(ops, f"{MODULE}.blocks", {attention.rope: ops.input(attention.head_dim)})
        for index in self.indices:
            x = self.layer.record(scope.child(str(index)), x)
        return ops.finish(x)

    def angles(self, positions: Tensor) -> Tensor:
        assert self.layer.attention.rope
        return axial_angles(self.layer.attention.rope, positions.flatten(0, 1))


def read_layer(
    file: ConfigFile, mlp: GeluMlp | GatedMlp, norm: LayerNorm | RmsNorm
) -> EncoderLayer:
    heads, head_dim = read_heads(file, "num_heads")
    rope = read_axial_rope(file, head_dim)
    return EncoderLayer(
        attention=SelfAttention(
            heads=heads, head_dim=head_dim, qkv=("attn.qkv",), output="attn.proj", rope=rope
        ),
        mlp=mlp,
        norm=norm,
        attention_norm="norm1",
        mlp_norm="norm2",
        norm_first=True,
    )


def read_layer_indices(file: ConfigFile, key: str, default: list[int]) -> list[int]:
    """Reads a list of layers. Any number that no layer has is dropped."""
    indices = file.get(key, default)
    if type(indices) is not list:
        file.lacks(key, "a list of layers' numbers")
    return [index for index in indices if index in range(file.size("depth"))]
