"""A picture's first token on transformers. Takes the model's name and the number of threads.

It reads OpenAI's messages and writes [seconds, prompt tokens], as lines of JSON.
"""

import base64
import io
import json
import sys
import time
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor


@torch.inference_mode()
def first_token(model: Any, processor: Any, messages: list[Any]) -> tuple[float, int]:
    """Times all from the file on, as a server's client would."""
    started = time.perf_counter()
    picture, words = messages[0]["content"]
    data = base64.b64decode(picture["image_url"]["url"].partition(",")[2])
    chat = [{"role": "user", "content": [{"type": "image"}, words]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(data))], return_tensors="pt")
    model(**inputs, logits_to_keep=1).logits.argmax(-1)
    return time.perf_counter() - started, inputs.input_ids.shape[1]


def faster_dtype() -> torch.dtype:
    """bfloat16 is the faster only on a CPU that has instructions for it."""

    def seconds(dtype: torch.dtype) -> float:
        square = torch.randn(768, 768).to(dtype)
        started = time.perf_counter()
        square @ square.T
        return time.perf_counter() - started

    return min((torch.float32, torch.bfloat16), key=lambda each: min(map(seconds, [each] * 3)))


def main() -> None:
    name, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=faster_dtype())
    processor = AutoProcessor.from_pretrained(name)  # type: ignore[no-untyped-call]
    for line in sys.stdin:
        print(json.dumps(first_token(model, processor, json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
