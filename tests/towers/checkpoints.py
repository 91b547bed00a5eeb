"""Builds a case in transformers, and saves it."""

import copy
import importlib
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.models.checkpoints import TINY
from tests.towers.families import Case
from tests.towers.torchvision_stand_in import standing_in

VOCABULARY = 320
TEXT_IDS = 257  # the bytes, and two newlines as one token. The special tokens follow
_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else 'PICTURE' }}"
    "{% endfor %}{% endif %}<|end|>{% endfor %}<|turn|>assistant"
)


def noise_picture(width, height, seed=0):
    """Has coarse shapes and fine grain, so that any resizing leaves it telling."""
    random = np.random.default_rng([seed, width, height])
    coarse = Image.fromarray(random.integers(0, 256, (5, 7, 3), np.uint8)).resize((width, height))
    grain = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
    return Image.blend(coarse, grain, 0.4)


@dataclass(frozen=True)
class Oracle:
    """transformers' model and processor, and the folder that they are saved in."""

    folder: Path
    model: Any
    processor: Any
    case: Case

    def inputs(self, parts):
        """Returns the model's inputs for a user's message of texts and pictures."""
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        messages = [{"role": "user", "content": content}]
        text = self.processor.tokenizer.apply_chat_template(messages, tokenize=False)
        pictures = [part for part in parts if not isinstance(part, str)] or None
        # Gemma 3's processor pans and scans only if each call says so.
        options = {key: value for key, value in self.case.settings.items() if "pan_and_scan" in key}
        with standing_in():
            return self.processor(text=[text], images=pictures, return_tensors="pt", **options)

    def logprobs(self, parts, output):
        """Returns [len(output), vocabulary]: what the model gives at each position of `output`."""
        inputs = dict(self.inputs(parts))
        more = torch.tensor([output[:-1]], dtype=torch.long)
        tails = {"input_ids": more, "attention_mask": torch.ones_like(more)}
        tails |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(more))
        for key in tails.keys() & inputs.keys():
            inputs[key] = torch.cat([inputs[key], tails[key]], 1)
        has_pictures = any("pixel_values" in key for key in inputs)
        for layer in self.model.modules():
            if isinstance(layer, BaseTunerLayer):  # Phi-4's adapter for pictures
                layer.enable_adapters(has_pictures)
        if "pixel_values" in inputs:
            inputs["pixel_values"] = inputs["pixel_values"].float()
        with torch.no_grad():
            return self.model(**inputs).logits[0, -len(output) :].log_softmax(-1)


def save_case(folder, case):
    """Saves a random model with its processor, as transformers does."""
    processor = make_processor(case)
    torch.manual_seed(0)
    is_flat = case.model_type == "phi4_multimodal"
    auto_class = "AutoModelForCausalLM" if is_flat else "AutoModelForImageTextToText"
    # With SDPA, transformers makes Phi-4's tower causal if no tile has padding.
    model = getattr(transformers, auto_class).from_config(
        make_config(case, processor.tokenizer), attn_implementation="eager"
    )
    for name, tensor in model.state_dict().items():
        _randomize(name, tensor)
    model.save_pretrained(folder)
    save_processor(folder, processor)
    return Oracle(folder, model.eval(), processor, case)


def save_processor(folder, processor):
    processor.tokenizer.save_pretrained(folder)
    processor.to_json_file(folder / "processor_config.json")


def make_processor(case):
    with standing_in():
        image_class = _class_at(case.image_processor)
        processor_class = _class_at(case.processor)
    given = {
        "image_processor": image_class(**copy.deepcopy(case.settings)),
        "tokenizer": _tokenizer(case.tokens),
        "image_seq_length": case.outer.get("mm_tokens_per_image", 280),
        **dict.fromkeys(("video_processor", "feature_extractor", "audio_processor")),
    }
    takes = inspect.signature(processor_class).parameters
    # It would insist on processors for video and sound.
    with patch.object(processor_class, "check_argument_for_proper_class"):
        return processor_class(**{key: value for key, value in given.items() if key in takes})


def _class_at(path):
    """The package's own exports would give a dummy for a class that wants torchvision."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"transformers.models.{module}"), name)


def _tokenizer(tokens):
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    bpe = Tokenizer(models.BPE({text: id_ for id_, text in enumerate(alphabet)}, [("Ċ", "Ċ")]))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.decoder = decoders.ByteLevel()
    bpe.add_special_tokens(["<|turn|>", "<|end|>", *tokens.named.values(), *tokens.others])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token="<|end|>",
        pad_token="<|end|>",
        extra_special_tokens=dict(tokens.named),
        chat_template=_TEMPLATE.replace("PICTURE", tokens.written),
    )


def make_config(case, tokenizer):
    ids = {"pad_token_id": 3, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    text = copy.deepcopy(TINY | {"vocab_size": VOCABULARY} | ids | case.text)
    image_token = {"image_token_id": tokenizer.convert_tokens_to_ids(case.tokens.feature)}
    if case.model_type == "phi4_multimodal":
        settings = text | {"vision_config": case.vision | image_token}
    else:
        settings = {"text_config": text, "vision_config": dict(case.vision)} | image_token
    return transformers.AutoConfig.for_model(
        case.model_type, **settings, **copy.deepcopy(case.outer)
    )


def _randomize(name, tensor):
    """Many tensors start as zeros, ones or infinities, or too small to show a mix-up."""
    is_towers = any(word in name for word in ("visual", "vision", "image_embed", "projector"))
    if tensor.ndim == 0:  # a bound of a clipped linear
        tensor.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
    elif name.endswith("A_log"):
        tensor.copy_(torch.linspace(-7, 1, len(tensor)))
    elif name.endswith(("std_bias", "std_scale")):
        tensor.uniform_(0.5, 1.5)
    elif tensor.ndim == 1:
        tensor += torch.randn_like(tensor) * 0.2
        if is_towers and name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor *= 0.5  # Gemma 4 does not scale its scores
    elif is_towers:
        is_table = any(word in name for word in ("pos", "extensor"))
        tensor.normal_(std=0.5 if is_table else tensor[0].numel() ** -0.5)
