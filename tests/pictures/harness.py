"""A tiny SmolVLM, chats with pictures, and transformers as their oracle."""

import base64
import io
import json
import shutil
import uuid

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.pictures.decoding import check_picture
from router.model.served_model import Model
from router.requests.chat import Chat
from router.settings import RouterSettings
from tests.support.models.checkpoints import TINY

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE_TOKENS = 16
VISION = {
    "hidden_size": 32,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 8,
    "initializer_range": 0.2,
}


def save_tiny_smolvlm(folder):
    """It has the real tokenizer and template. A picture is up to 3 by 3 tiles, and the whole."""
    real = Checkpoint.find(SMOLVLM, weights=False)
    for pattern in ("*token*.json", "chat_template.json", "generation_config.json"):
        for path in real.folder.glob(pattern):
            shutil.copy(path, folder)
    sizes = {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}}
    for name, changes in (("preprocessor", sizes), ("processor", {"image_seq_len": TILE_TOKENS})):
        file = f"{name}_config.json"
        (folder / file).write_text(json.dumps(real.read_json(file) | changes))
    config = AutoConfig.for_model(
        "idefics3",
        text_config=TINY | {"model_type": "llama", "vocab_size": 49280, "pad_token_id": 2},
        vision_config=VISION,
        image_token_id=real.config["image_token_id"],
        pad_token_id=2,
        scale_factor=2,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:  # norms start as ones and biases as zeros, which would hide a mix-up
            tensor += torch.randn_like(tensor) * 0.2
    model.save_pretrained(folder)
    return folder


def load_router_model(folder):
    return Model.load(RouterSettings(model=str(folder)))


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def user(*parts, role="user"):
    """A message of texts and PIL images."""
    return {"role": role, "content": list(parts)}


def as_openai(messages):
    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        url = "data:image/png;base64," + base64.b64encode(png(each)).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    return [message | {"content": list(map(part, message["content"]))} for message in messages]


def images_in(messages):
    return [part for each in messages for part in each["content"] if not isinstance(part, str)]


def as_chat(messages, **fields):
    """The chat as the router has it once its pictures have been checked."""
    chat = Chat.parse({"messages": as_openai(messages), **fields})
    return chat.with_pictures([check_picture(png(each)) for each in images_in(messages)])


def request_body(messages, **fields):
    """A greedy request. Without a cache_salt, it finds nothing cached."""
    usual = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": True}
    usual |= {"cache_salt": uuid.uuid4().hex, "return_tokens_as_token_ids": True}
    return {"messages": as_openai(messages)} | usual | fields


def ask(mesh, messages, **fields):
    reply = mesh.http.post("/v1/chat/completions", json=request_body(messages, **fields))
    assert reply.status_code == 200, reply.text
    return reply


def encoded_pictures(mesh):
    return sum(node["encoded_pictures"] for node in mesh.idle_nodes())


class Oracle:
    def __init__(self, folder):
        self.processor = AutoProcessor.from_pretrained(folder)
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
        self.model = model.eval().requires_grad_(False)

    def inputs(self, messages):
        def part(each):
            return {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"}

        chat = [each | {"content": list(map(part, each["content"]))} for each in messages]
        text = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        return self.processor(text=text, images=images_in(messages) or None, return_tensors="pt")

    def check(self, messages, usage, entries):
        """Asserts that an answer has the oracle's prompt length, greedy tokens and logprobs."""
        inputs = dict(self.inputs(messages))
        prompt = inputs.pop("input_ids")[0].tolist()
        del inputs["attention_mask"]
        assert usage["prompt_tokens"] == len(prompt)
        tokens = [int(each["token"].removeprefix("token_id:")) for each in entries]
        ids = torch.tensor([prompt + tokens[:-1]])
        expected = self.model(ids, **inputs, logits_to_keep=len(tokens)).logits[0].log_softmax(-1)
        assert tokens == expected.argmax(1).tolist()
        logprobs = [each["logprob"] for each in entries]
        assert logprobs == pytest.approx(expected.amax(1).tolist(), abs=0.005)

    def check_reply(self, messages, reply):
        body = reply.json()
        for choice in body["choices"]:
            self.check(messages, body["usage"], choice["logprobs"]["content"])
