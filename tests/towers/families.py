"""Small configs with the structure of each family's published ones, their heads' sizes included."""

from typing import NamedTuple

from engine.models.common import FULL, SLIDING
from tests.engine.families import GEMMA4, QWEN3_5, QWEN3_5_EXPERTS, longrope, rope


class Tokens(NamedTuple):
    """A family's special tokens."""

    written: str  # by its template, for a picture
    named: dict[str, str]  # by the tokenizer's attributes
    others: tuple[str, ...] = ()

    @property
    def feature(self):
        return self.named.get("image_token") or self.others[0]


class Case(NamedTuple):
    model_type: str
    tokens: Tokens
    text: dict  # beyond tests.support.models.checkpoints.TINY
    vision: dict
    image_processor: str  # the module under transformers.models, and the class
    settings: dict  # of that class
    processor: str
    outer: dict = {}  # noqa: RUF012 (at the top of config.json)


_QWEN = Tokens(
    "<|vision_start|><|image_pad|><|vision_end|>",
    {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
    ("<|vision_start|>", "<|vision_end|>"),
)
_QWEN_PIXELS = "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil"
_QWEN3_VISION = {"depth": 4, "hidden_size": 144, "num_heads": 2, "intermediate_size": 100}
_QWEN3_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 49}
_QWEN3_VL = Case(
    "qwen3_vl",
    _QWEN,
    {"head_dim": 32, "num_hidden_layers": 4}
    | rope(mrope_section=[6, 5, 5], mrope_interleaved=True),
    _QWEN3_VISION | {"deepstack_visual_indexes": [0, 2]},
    _QWEN_PIXELS,
    {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    | {"size": {"shortest_edge": 4 * 32**2, "longest_edge": 70 * 32**2}},
    "qwen3_vl.processing_qwen3_vl.Qwen3VLProcessor",
)
_QWEN3_5 = _QWEN3_VL._replace(
    model_type="qwen3_5",
    text=QWEN3_5 | rope(mrope_section=[3, 3, 2], mrope_interleaved=True),
    vision=_QWEN3_VISION | {"depth": 2},
    outer={"tie_word_embeddings": True},
)
_SIGLIP = {"hidden_size": 144, "num_attention_heads": 2, "intermediate_size": 100}
_SIGLIP |= {"num_hidden_layers": 3, "patch_size": 14}
_GEMMA3 = Case(
    "gemma3",
    Tokens(
        "<start_of_image>",
        {"image_token": "<image_soft_token>"}
        | {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    ),
    {"head_dim": 32, "sliding_window": 30, "layer_types": [SLIDING, FULL, SLIDING]},
    _SIGLIP | {"image_size": 14 * 14, "vision_use_head": False},
    "gemma3.image_processing_pil_gemma3.Gemma3ImageProcessorPil",
    {"size": {"height": 14 * 14, "width": 14 * 14}},
    "gemma3.processing_gemma3.Gemma3Processor",
    {"mm_tokens_per_image": 49},
)
_GEMMA4_VISION = {"intermediate_size": 96, "num_hidden_layers": 2, "position_embedding_size": 256}
_GEMMA4_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2}
_GEMMA4 = Case(
    "gemma4",
    Tokens(
        "<|image|>",
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        ("<|video|>",),
    ),
    GEMMA4 | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
    _GEMMA4_VISION | {"hidden_size": 144, "head_dim": 72, "standardize": True},
    "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil",
    {"max_soft_tokens": 70},
    "gemma4.processing_gemma4.Gemma4Processor",
)

CASES = {
    "qwen2_5_vl": Case(
        "qwen2_5_vl",
        _QWEN,
        rope(mrope_section=[2, 3, 3]),
        {"depth": 5, "hidden_size": 160, "num_heads": 2, "intermediate_size": 108}
        | {"fullatt_block_indexes": [2, 4], "out_hidden_size": 64},
        _QWEN_PIXELS,
        {"size": {"shortest_edge": 4 * 28**2, "longest_edge": 90 * 28**2}},
        "qwen2_5_vl.processing_qwen2_5_vl.Qwen2_5_VLProcessor",
    ),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL._replace(
        model_type="qwen3_vl_moe",
        text=_QWEN3_VL.text
        | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5._replace(
        model_type="qwen3_5_moe", text=_QWEN3_5.text | QWEN3_5_EXPERTS, outer={}
    ),
    "gemma3": _GEMMA3,
    "gemma3_pan_and_scan": _GEMMA3._replace(
        settings=_GEMMA3.settings
        | {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 60}
        | {"pan_and_scan_max_num_crops": 3, "pan_and_scan_min_ratio_to_activate": 1.2}
    ),
    "gemma4_large": _GEMMA4,
    "gemma4_small": _GEMMA4._replace(
        text=GEMMA4
        | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 16}
        | {"vocab_size_per_layer_input": 320},
        vision=_GEMMA4_VISION | {"hidden_size": 128, "head_dim": 64, "use_clipped_linears": True},
    ),
    "gemma4_unified": _GEMMA4._replace(
        model_type="gemma4_unified",
        text=GEMMA4 | {"sliding_window": 80},
        vision={"mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 80},
        image_processor="gemma4_unified.image_processing_gemma4_unified.Gemma4UnifiedImageProcessor",
        processor="gemma4_unified.processing_gemma4_unified.Gemma4UnifiedProcessor",
    ),
    "llama4": Case(
        "llama4",
        Tokens(
            "<|image|>",
            {},
            (
                *("<|patch|>", "<|image|>", "<|image_start|>", "<|image_end|>"),
                *("<|tile_x_separator|>", "<|tile_y_separator|>"),
            ),
        ),
        {"head_dim": 32, "attention_chunk_size": 64, "num_local_experts": 4}
        | {"intermediate_size": 32, "intermediate_size_mlp": 96, "no_rope_layer_interval": 2},
        {"hidden_size": 176, "num_attention_heads": 2, "intermediate_size": 4 * 176}
        | {"num_hidden_layers": 2, "image_size": 112, "vision_output_dim": 80}
        | {"projector_input_dim": 80, "projector_output_dim": 80},
        "llama4.image_processing_llama4.Llama4ImageProcessor",
        {"size": {"height": 112, "width": 112}, "max_patches": 6},
        "llama4.processing_llama4.Llama4Processor",
    ),
    "phi4_multimodal": Case(
        "phi4_multimodal",
        Tokens("<|image|>", {"image_token": "<|image|>", "audio_token": "<|audio|>"}),
        longrope(6, 16, partial_rotary_factor=0.75) | {"tie_word_embeddings": True},
        _SIGLIP | {"image_size": 448},  # transformers counts tokens for no other size
        "phi4_multimodal.image_processing_phi4_multimodal.Phi4MultimodalImageProcessor",
        {"dynamic_hd": 2},
        "phi4_multimodal.processing_phi4_multimodal.Phi4MultimodalProcessor",
        {
            "audio_config": {"hidden_size": 16, "intermediate_size": 16, "num_blocks": 1}
            | {"num_attention_heads": 1, "nemo_conv_channels": 4, "ext_pw_out_channel": 16}
            | {"depthwise_separable_out_channel": 16}
        },
    ),
}
