"""One stream on transformers. Takes the model's folder."""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM


@torch.inference_mode()
def generate(model: Any, prompt: list[int], tokens: int) -> list[tuple[float, int]]:
    """A bare loop, which is a little faster than `model.generate`."""
    started, arrivals, cache, ids = time.perf_counter(), [], None, torch.tensor([prompt])
    for count in range(1, tokens + 1):
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache, ids = output.past_key_values, output.logits.argmax(-1)
        arrivals.append((time.perf_counter() - started, count))
    return arrivals


def main() -> None:
    models = [
        AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=d) for d in ("float32", "bfloat16")
    ]
    # Which type is faster depends on the CPU and on the phase, so each phase gets its best.
    trials = {model: [generate(model, [1000] * 512, 8) for _ in range(2)][1] for model in models}
    for_prefill = min(models, key=lambda model: trials[model][0][0])
    for_decode = min(models, key=lambda model: trials[model][-1][0] - trials[model][0][0])
    for line in sys.stdin:
        (prompt,), tokens = json.loads(line)
        model = for_prefill if tokens == 1 else for_decode
        print(json.dumps([generate(model, prompt, tokens)]), flush=True)


if __name__ == "__main__":
    main()
