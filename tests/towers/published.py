"""Rewrites what transformers has saved into the forms in which some families are published."""

import json
import re

import peft
import torch
from safetensors.torch import load_file, save_file

_PHI_LORA = {"r": 8, "lora_alpha": 16}
_PHI_NAMES = {
    "img_projection_up": "img_projection.0",
    "img_projection_down": "img_projection.2",
    "global_img_feature_extensor": "glb_GN",
    "sub_img_feature_extensor": "sub_GN",
}


def edit_json(path, edit):
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))


def _rename_tensors(folder, rename):
    path = folder / "model.safetensors"
    save_file({rename(name): tensor.clone() for name, tensor in load_file(path).items()}, path)


def as_first_qwen2_5_vl(oracle):
    """A flat config with the older spelling of RoPE, and areas in preprocessor_config.json."""

    def flatten(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        del text["layer_types"], config["vision_config"]["rope_parameters"]
        scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        older = {"rope_scaling": scaling, "rope_theta": rope["rope_theta"], "sliding_window": 32}
        return text | config | older

    edit_json(oracle.folder / "config.json", flatten)
    size = oracle.processor.image_processor.size
    _only_preprocessor_config(oracle, min_pixels=size.shortest_edge, max_pixels=size.longest_edge)


def add_vision_lora(oracle):
    """Gives Phi-4-multimodal its adapter for pictures, in the oracle and in a folder of its own."""
    modules = r"model\.layers\.\d+\.(self_attn\.(qkv|o)_proj|mlp\.(gate_up|down)_proj)"
    config = peft.LoraConfig(**_PHI_LORA, target_modules=modules, init_lora_weights=False)
    torch.manual_seed(1)
    adapted = peft.get_peft_model(oracle.model, config)
    adapted.save_pretrained(oracle.folder / "vision-lora")


def as_first_phi4(oracle):
    """The type phi4mm, with the adapter inside the weights, and a template that takes no parts."""
    folder = oracle.folder
    tensors = {}
    for name, tensor in oracle.model.state_dict().items():
        for saved, published in (_PHI_NAMES | {".default.": ".vision."}).items():
            name = name.replace(saved, published)
        tensors[name] = tensor.clone()
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    first = {
        "model_type": "phi4mm",
        "vision_lora": _PHI_LORA,
        "architectures": ["Phi4MMForCausalLM"],
    }
    edit_json(folder / "config.json", lambda config: config | first)
    _only_preprocessor_config(oracle, dynamic_hd=oracle.processor.image_processor.dynamic_hd)
    (folder / "chat_template.jinja").write_text(
        "{% for message in messages %}"
        "{{ '<|turn|>' + message.role + '\n' + message.content + '<|end|>' }}"
        "{% endfor %}<|turn|>assistant"
    )
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<|image|>", "<|endoftext10|>"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))


def _only_preprocessor_config(oracle, **settings):
    (oracle.folder / "processor_config.json").unlink()
    (oracle.folder / "preprocessor_config.json").write_text(json.dumps(settings))


def as_saved_in_memory(oracle):
    """The names that the tensors have in transformers' modules, under which some releases save."""
    tensors = {name: tensor.clone() for name, tensor in oracle.model.state_dict().items()}
    save_file(tensors, oracle.folder / "model.safetensors")


def as_first_gemma3(oracle):
    """SigLIP has one more module around it."""
    outer = re.compile(r"^vision_tower\.(vision_model\.)?")
    _rename_tensors(oracle.folder, lambda name: outer.sub("vision_tower.vision_model.", name))


# By name: the case, and what is done to its folder.
FORMS = {
    "qwen2_5_vl as published": ("qwen2_5_vl", as_first_qwen2_5_vl),
    "qwen2_5_vl as in memory": ("qwen2_5_vl", as_saved_in_memory),
    "gemma3 as published": ("gemma3", as_first_gemma3),
    "gemma3 as in memory": ("gemma3", as_saved_in_memory),
    "gemma4_unified as in memory": ("gemma4_unified", as_saved_in_memory),
    "phi4 with its adapter": ("phi4_multimodal", add_vision_lora),
    "phi4 as published": ("phi4_multimodal", add_vision_lora, as_first_phi4),
}
