"""Writes a Q4_K_M file in the shape of a published model, with random codes.

It is for timing a model whose weights are not at hand. Its answers are noise.
"""

import argparse
import io
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from kvrelay.internal.checkpoint.gguf.header import read_headers

Type = gguf.GGMLQuantizationType
Sizes = tuple[int, ...]
_VECTORS = {"ssm_a": -0.05, "ssm_dt.bias": 0.0}  # the value of each that is not all ones


class Shape(NamedTuple):
    architecture: str
    vocabulary: int
    settings: dict[str, Any]
    tensors: dict[str, Sizes | NDArray[np.float32]]


def _qwen3_5_0_8b() -> Shape:
    vocabulary = 248_320
    hidden = 1024
    settings = {
        "block_count": 24,
        "context_length": 262_144,
        "embedding_length": hidden,
        "feed_forward_length": 3584,
        "full_attention_interval": 4,
        "attention.head_count": 8,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 16,
        "ssm.inner_size": 2048,
    }
    recurrent = _weights(attn_qkv=(6144, hidden), attn_gate=(2048, hidden), ssm_out=(hidden, 2048))
    recurrent |= _weights(ssm_alpha=(16, hidden), ssm_beta=(16, hidden))
    recurrent |= _weights(ssm_conv1d=(6144, 4), ssm_norm=(128,))
    recurrent |= dict.fromkeys(_VECTORS, (16,))
    attention = _attention(hidden, heads=8, kv_heads=2, dim=256) | _weights(attn_q=(4096, hidden))
    shape = Shape("qwen35", vocabulary, settings, {})
    shape.tensors.update(_weights(token_embd=(vocabulary, hidden), output_norm=(hidden,)))
    for layer in range(24):
        own = (recurrent if (layer + 1) % 4 else attention) | _mlp(hidden, 3584)
        own |= _weights(attn_norm=(hidden,), post_attention_norm=(hidden,))
        shape.tensors.update({f"blk.{layer}.{name}": sizes for name, sizes in own.items()})
    return shape


def _gemma_4_e2b() -> Shape:
    vocabulary = 262_144
    hidden = 1536
    slides = [(layer + 1) % 5 > 0 for layer in range(35)]
    mlp_sizes = [6144] * 15 + [12_288] * 20
    settings = {
        "block_count": 35,
        "context_length": 131_072,
        "embedding_length": hidden,
        "embedding_length_per_layer_input": 256,
        "feed_forward_length": mlp_sizes,
        "final_logit_softcapping": 30.0,
        "attention.head_count": 8,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.shared_kv_layers": 20,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": slides,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: 512, f"{key}_swa": 256}
    divisors = np.array([1] * 64 + [1e30] * 192, np.float32)
    shape = Shape("gemma4", vocabulary, settings, {"rope_freqs.weight": divisors})
    shape.tensors.update(
        _weights(token_embd=(vocabulary, hidden), per_layer_token_embd=(vocabulary, 35 * 256))
        | _weights(per_layer_model_proj=(35 * 256, hidden), per_layer_proj_norm=(256,))
        | _weights(output_norm=(hidden,))
    )
    norms = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")
    for layer in range(35):
        own = _attention(hidden, heads=8, kv_heads=1, dim=256 if slides[layer] else 512)
        own |= _mlp(hidden, mlp_sizes[layer]) | _weights(**dict.fromkeys(norms, (hidden,)))
        own |= _weights(inp_gate=(256, hidden), proj=(hidden, 256), layer_output_scale=(1,))
        shape.tensors.update({f"blk.{layer}.{name}": sizes for name, sizes in own.items()})
        # Gemma 4 does not scale its scores, so norms of 1 would put all attention on one key.
        for name in ("attn_q_norm.weight", "attn_k_norm.weight"):
            shape.tensors[f"blk.{layer}.{name}"] = np.full(own[name], 0.25, np.float32)
    return shape


def _weights(**modules: Sizes) -> dict[str, Sizes]:
    return {f"{module}.weight": sizes for module, sizes in modules.items()}


def _attention(hidden: int, heads: int, kv_heads: int, dim: int) -> dict[str, Sizes]:
    kv = (kv_heads * dim, hidden)
    return _weights(
        attn_q=(heads * dim, hidden),
        attn_k=kv,
        attn_v=kv,
        attn_output=(hidden, heads * dim),
        attn_q_norm=(dim,),
        attn_k_norm=(dim,),
    )


def _mlp(hidden: int, size: int) -> dict[str, Sizes]:
    return _weights(ffn_gate=(size, hidden), ffn_up=(size, hidden), ffn_down=(hidden, size))


SHAPES = {"qwen3.5-0.8b": _qwen3_5_0_8b, "gemma-4-e2b": _gemma_4_e2b}


def _type_of(name: str, sizes: Sizes, layers: int) -> Type:
    """Chooses as llama-quantize does for Q4_K_M."""
    if len(sizes) == 1 or "conv1d" in name:
        return Type.F32
    if not name.startswith("blk."):
        return Type.Q6_K if "token_embd" in name else Type.F16
    _, number, module, _ = name.split(".")
    after_first_eighth = int(number) - layers // 8
    is_wider = after_first_eighth < 0 or int(number) >= 7 * layers // 8
    is_wider |= after_first_eighth % 3 == 2
    return Type.Q6_K if is_wider and module in ("attn_v", "attn_qkv", "ffn_down") else Type.Q4_K


def _content(name: str, sizes: Sizes, kind: Type, random: np.random.Generator) -> NDArray[Any]:
    """Returns a tensor whose products keep their inputs' size."""
    if len(sizes) == 1:
        return np.full(sizes, _VECTORS.get(name.split(".", 2)[-1], 1), np.float32)
    spread = sizes[1] ** -0.5
    if kind in (Type.F32, Type.F16):
        return gguf.quantize(random.standard_normal(sizes, np.float32) * spread, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = sizes[0] * sizes[1] // weights
    words = random.integers(2**64, size=-(-count * size // 8), dtype=np.uint64)
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    if kind == Type.Q4_K:  # every multiplier is 15, and the codes' spread is 4.6
        scale = spread / 15 / 4.6
        blocks[:, :4] = np.array([scale, 7.5 * scale], np.float16).view(np.uint8)
        blocks[:, 4:16] = [15] * 8 + [255] * 4
    else:  # every multiplier is 16, and the codes' spread is 18.5
        blocks[:, -18:-2] = 16
        blocks[:, -2:] = np.array([spread / 16 / 18.5], np.float16).view(np.uint8)
    return blocks.reshape(sizes[0], -1)


def _tokenizer(path: Path, size: int) -> dict[str, Any]:
    """Returns a file's tokenizer, padded to `size` tokens."""
    header = read_headers([str(path)], lambda name: io.BytesIO(Path(name).read_bytes()))
    values = {key: each for key, each in header.metadata.items() if key.startswith("tokenizer.")}
    padding = range(len(values["tokenizer.ggml.tokens"]), size)
    values["tokenizer.ggml.tokens"] += [f"[PAD{number}]" for number in padding]
    values["tokenizer.ggml.token_type"] += [gguf.TokenType.UNUSED.value] * len(padding)
    return values


def write(shape: Shape, vocabulary: Path, path: Path) -> None:
    values = _tokenizer(vocabulary, shape.vocabulary)
    values |= {f"{shape.architecture}.{key}": value for key, value in shape.settings.items()}
    writer = gguf.GGUFWriter(path, shape.architecture)
    for key, value in values.items():
        is_count = type(value) is int
        value_type = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    random = np.random.default_rng(0)
    for tensor, given in shape.tensors.items():
        if isinstance(given, tuple):
            kind = _type_of(tensor, given, shape.settings["block_count"])
            writer.add_tensor(tensor, _content(tensor, given, kind, random), raw_dtype=kind)
        else:
            writer.add_tensor(tensor, given)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("vocabulary", type=Path, help="the family's ggml-vocab-*.gguf in llama.cpp")
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    write(SHAPES[args.shape](), args.vocabulary, args.file)


if __name__ == "__main__":
    main()
