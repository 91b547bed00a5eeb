"""The other names under which checkpoints keep the tensors that a family asks for.

Multimodal models have been published and saved in several layouts. An alias is no part of a
checkpoint's digest.
"""

import re

_RENAMES = [
    (re.compile(stored), asked)
    for stored, asked in (
        # Some releases of transformers save towers under `model`, and Qwen2.5-VL's decoder deeper.
        (r"^model\.(?=visual|vision_tower|vision_embedder|embed_vision|multi_modal_projector)", ""),
        (r"^language_model\.", ""),
        (r"^vision_tower\.vision_model\.", "vision_tower."),
        # Gemma 4 without a tower
        (r"^embed_vision\.(?=patch_|pos_)", "vision_embedder."),
        (r"^embed_vision\.multimodal_embedder\.", "embed_vision."),
        # Phi-4-multimodal as it was first published, with its adapters inside it
        (r"\.base_layer\.", "."),
        (r"\.img_projection\.0\.", ".img_projection_up."),
        (r"\.img_projection\.2\.", ".img_projection_down."),
        (r"\.glb_GN$", ".global_img_feature_extensor"),
        (r"\.sub_GN$", ".sub_img_feature_extensor"),
    )
]


def alias_of(name: str) -> str:
    """Returns the name that a family may ask for a stored tensor by, beside its own."""
    for stored, asked in _RENAMES:
        name = stored.sub(asked, name)
    return name
