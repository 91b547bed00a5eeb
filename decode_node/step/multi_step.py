"""Multi-step decoding: runs a batch of live streams again, without going back to the scheduler.

A step's weights push everything else out of the CPU's caches, so the Python between two steps runs
cold, and takes a tenth of a small model's time. Tokens wait for the next message anyway, so the
steps until then can share one round of scheduling and bookkeeping.
"""

from collections.abc import Callable, Sequence

from decode_node.step.model_runner import ModelRunner, SamplerOutput
from decode_node.step.stream import Stream


def run_further_steps(
    runner: ModelRunner,
    streams: Sequence[Stream],
    outputs: Sequence[SamplerOutput],
    must_end: Callable[[], bool],
) -> int:
    """Adds tokens to the `outputs` of the step that `runner` has just run, which had no drafts.

    It ends as soon as a stream does, or needs a page. Returns the number of further steps.
    """
    if must_end():
        return 0
    most = min(map(_steps_in_reach, streams))
    samplings = [stream.sampling for stream in streams]
    for count in range(most):
        pairs = zip(streams, outputs, strict=True)
        if must_end() or any(output.tokens[-1] in stream.stop_tokens for stream, output in pairs):
            return count
        for output, token in zip(outputs, runner.execute_next(samplings), strict=True):
            output.tokens.append(token)
    return most


def _steps_in_reach(stream: Stream) -> int:
    """Counts the further steps that the stream can take. Its newest token is not appended yet."""
    needs_logits = stream.processor is not None or stream.top_logprobs is not None
    if needs_logits or not stream.has_output:
        return 0
    return min(stream.block_table.end, stream.max_length - 1) - len(stream.tokens)
