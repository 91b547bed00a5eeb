"""Checks a request's settings, and prepares what edits its logits."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

from engine.graph.batch import SamplingParams
from engine.sampling.editor import Editor
from engine.sampling.guide import Guide
from engine.sampling.rules import Rules
from kvrelay.internal.grammar.compiler import GrammarError, Grammars
from kvrelay.v1.decode_pb2 import DecodeRequest

_MOST_PROMPT_ALTERNATIVES = 100  # they are all held until the first token


class Intake:
    def __init__(self, vocab_size: int, grammars: Grammars | None) -> None:
        self._vocab_size = vocab_size
        self._grammars = grammars
        # Apart from asyncio's own threads, so that slow grammars hold up only other grammars.
        self._compilers = ThreadPoolExecutor(2, "grammar")

    def fault_in(self, request: DecodeRequest) -> str | None:
        if request.max_tokens <= len(request.emitted_token_ids):
            return "max_tokens must be more than the tokens already emitted."
        if not (0 <= request.sampling.temperature < math.inf and 0 < request.sampling.top_p <= 1):
            return "temperature must be at least 0, and top_p above 0 and at most 1."
        if not (request.max_stall_seconds >= 0 and 0 <= request.expected_seconds < math.inf):
            return "max_stall_seconds and expected_seconds must be at least 0."
        if request.HasField("top_prompt_logprobs"):
            if request.HasField("prefill") or request.emitted_token_ids:
                return "top_prompt_logprobs goes with neither prefill nor emitted_token_ids."
            if request.top_prompt_logprobs > _MOST_PROMPT_ALTERNATIVES:
                return f"top_prompt_logprobs must be at most {_MOST_PROMPT_ALTERNATIVES}."
        return _rules(request).fault(self._vocab_size)

    async def editor(self, request: DecodeRequest, draw: SamplingParams) -> Editor | None:
        """None for a plain request. Raises GrammarError."""
        rules, output, guide = _rules(request), request.emitted_token_ids, None
        if request.grammar:
            if self._grammars is None:
                raise GrammarError("This node was started without a tokenizer.")
            stops = rules.stops_below(self._vocab_size)
            guide = await asyncio.wrap_future(
                self._compilers.submit(Guide, self._grammars, request.grammar, stops, output)
            )
        prompt = request.prompt_token_ids
        editor = Editor(rules, draw.effective_temperature, self._vocab_size, prompt, output, guide)
        return None if editor.idle else editor


def _rules(request: DecodeRequest) -> Rules:
    sampling = request.sampling
    return Rules(
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty or 1,
        logit_bias=dict(sampling.logit_bias),
        min_tokens=request.min_tokens,
        stop_tokens=frozenset(request.stop_token_ids),
    )
