"""Checks a request's settings, and prepares what edits its logits."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

from engine.graph.batch import SamplingParams
from engine.sampling.guide import GrammarGuide
from engine.sampling.params import LogitsParams
from engine.sampling.processor import LogitsProcessor
from kvrelay.internal.grammar.compiler import GrammarError, Grammars
from kvrelay.internal.scheduling.pictures import check_places
from kvrelay.v1.decode_pb2 import DecodeRequest

_MOST_PROMPT_ALTERNATIVES = 100  # they are all held until the first token


class Intake:
    def __init__(self, vocab_size: int, grammars: Grammars | None) -> None:
        self._vocab_size = vocab_size
        self._grammars = grammars
        # Apart from asyncio's own threads, so that slow grammars hold up only other grammars.
        self._compilers = ThreadPoolExecutor(2, "grammar")

    def fault_in(self, request: DecodeRequest) -> str | None:
        """Says what is wrong with the request, if anything."""
        if request.max_tokens <= len(request.emitted_token_ids):
            return "max_tokens must be more than the tokens already emitted."
        if not (0 <= request.sampling.temperature < math.inf and 0 < request.sampling.top_p <= 1):
            return "temperature must be at least 0, and top_p above 0 and at most 1."
        if not (request.max_stall_seconds >= 0 and 0 <= request.expected_seconds < math.inf):
            return "max_stall_seconds and expected_seconds must be at least 0."
        if request.HasField("top_prompt_logprobs"):
            if request.HasField("prefill") or request.emitted_token_ids:
                return "top_prompt_logprobs goes with neither prefill nor emitted_token_ids."
            if request.pictures:
                return "top_prompt_logprobs does not go with pictures."
            if request.top_prompt_logprobs > _MOST_PROMPT_ALTERNATIVES:
                return f"top_prompt_logprobs must be at most {_MOST_PROMPT_ALTERNATIVES}."
        try:
            check_places(request.pictures, len(request.prompt_token_ids) - 1)
        except ValueError as error:
            return str(error)
        return _logits_params(request).fault(self._vocab_size)

    async def logits_processor(
        self, request: DecodeRequest, sampling: SamplingParams
    ) -> LogitsProcessor | None:
        """Builds the request's processor, or None if it needs none. Raises GrammarError."""
        params = _logits_params(request)
        output = request.emitted_token_ids
        guide = None
        if request.grammar:
            if self._grammars is None:
                raise GrammarError("This node was started without a tokenizer.")
            stops = params.stops_below(self._vocab_size)
            guide = await asyncio.wrap_future(
                self._compilers.submit(GrammarGuide, self._grammars, request.grammar, stops, output)
            )
        temperature = sampling.effective_temperature
        prompt = request.prompt_token_ids
        processor = LogitsProcessor(params, temperature, self._vocab_size, prompt, output, guide)
        return None if processor.idle else processor


def _logits_params(request: DecodeRequest) -> LogitsParams:
    sampling = request.sampling
    return LogitsParams(
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty or 1,
        logit_bias=dict(sampling.logit_bias),
        min_tokens=request.min_tokens,
        stop_tokens=frozenset(request.stop_token_ids),
    )
