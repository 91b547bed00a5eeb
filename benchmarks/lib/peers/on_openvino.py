"""Streams on OpenVINO GenAI's continuous batching. Takes the exported model's folder."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai


def main() -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 2  # GB
    scheduler.max_num_batched_tokens = 2048
    pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU")
    for line in sys.stdin:
        prompts, tokens = json.loads(line)
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        started = time.perf_counter()
        handles = [
            pipeline.add_request(i, openvino.Tensor(np.array([prompt])), config)
            for i, prompt in enumerate(prompts)
        ]
        streams: list[list[tuple[float, int]]] = [[] for _ in prompts]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            now = time.perf_counter() - started
            for handle, arrivals in zip(handles, streams, strict=True):
                while handle.can_read():
                    new = sum(len(output.generated_ids) for output in handle.read().values())
                    if new:
                        arrivals.append((now, new + (arrivals[-1][1] if arrivals else 0)))
        print(json.dumps(streams), flush=True)


if __name__ == "__main__":
    main()
