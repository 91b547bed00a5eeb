"""Turns a prompt and its options into requests that any decode node can serve."""

import secrets
from dataclasses import replace

from kvrelay.internal.checkpoint.adapters import MERGE_INSTEAD, Adapter
from kvrelay.internal.grammar.compiler import GrammarError
from kvrelay.internal.scheduling.pictures import pictures_end
from kvrelay.v1.decode_pb2 import Sampling
from router.errors import ContextExceeded, InvalidRequest
from router.model.fork_points import fork_points
from router.model.served_model import Model
from router.requests.chat import Chat
from router.requests.options import Options, SamplingOptions
from router.requests.request import Arrival, Prompt, ValidRequest

# Nodes sample in float32, where a smaller temperature overflows and a smaller top_p becomes 0.
_SAMPLING_EPS = 1e-6
_LARGEST_BIAS = 100
_ANY_SEED = -1  # as in vLLM, and the default of many chat front ends
_TAIL_TOKENS = 64  # enough to show whether the template has opened or closed the reasoning


def validate(
    model: Model, arrival: Arrival, prompt: Prompt, options: Options, limit: int
) -> ValidRequest:
    """Tokenises and checks a prompt, and returns its first choice, still without a grammar.

    It is slow, and safe to call from any thread.
    """
    model.check_token_ids(list(options.logit_bias), "logit_bias")
    model.check_token_ids(options.stop_token_ids, "stop_token_ids")
    truncates = bool(options.truncate_prompt_tokens)
    whole = model.encode_with_pictures(
        prompt, None if truncates else limit, options.add_special_tokens
    )
    if not whole.token_ids:
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        raise InvalidRequest("The prompt is empty.", param=param)
    token_ids, pictures = whole.truncated(_truncated_length(options, limit)) if truncates else whole
    adapter = model.adapters.get(options.model)
    if pictures:
        _check_goes_with_pictures(options, adapter)
    is_whole_text = isinstance(prompt, str) and len(token_ids) == len(whole.token_ids)
    forks = fork_points(token_ids, model.eos_token_ids, model.tokenizer.token_bytes)
    max_tokens = _fit_max_tokens(len(token_ids), options.max_tokens, limit)
    if options.min_tokens > max_tokens:
        raise InvalidRequest(f"min_tokens is over the {max_tokens} allowed.", param="min_tokens")
    eos = frozenset() if options.ignore_eos else model.eos_token_ids
    return ValidRequest(
        arrival=arrival,
        options=options,
        prompt_token_ids=token_ids,
        fork_points=[pictures_end(pictures), *forks] if pictures else forks,
        pictures=pictures,
        prompt_text=str(prompt) if is_whole_text else None,
        continues_prompt=not isinstance(prompt, Chat) or prompt.continue_final_message,
        sampling=_sampling(options, model),
        max_tokens=max_tokens,
        stop_token_ids=eos.union(options.stop_token_ids),
        salt=arrival.salt(options.cache_salt),
        adapter=_adapter(model, options.model, has_pictures=bool(pictures)),
    )


def _adapter(model: Model, name: str, *, has_pictures: bool) -> str:
    """Returns the digest of the LoRA adapter that serves a request, or "" if none does."""
    asked = model.adapters.get(name)
    own = model.pictures.adapter if model.pictures and has_pictures else ""
    if asked and own:
        raise InvalidRequest(
            f"{model.name!r} sees pictures through a LoRA adapter of its own, and a request can "
            f"have only one. Send pictures to {model.name!r}, and not to {name!r}.",
            param="model",
        )
    return asked.digest if asked else own


def checked_grammar(model: Model, prompt: Prompt, request: ValidRequest) -> str:
    """Returns the output's grammar, once it has compiled, or "" if the output is free.

    It can take seconds, without the GIL.
    """
    answer = request.options.structured_outputs
    tools = prompt.tool_use() if isinstance(prompt, Chat) else None
    param = "response_format" if answer else "tools"
    try:
        if grammar := answer.to_grammar():
            model.grammars.compile(grammar)  # alone first, for an error in the client's own terms
        whole = grammar
        if isinstance(prompt, Chat):
            whole = model.dialect.grammar(prompt_tail(model, request), grammar, tools)
        if whole and whole != grammar:
            model.grammars.compile(whole)
    except GrammarError as error:
        what = "The schema or grammar" if answer else "The tools' grammar"
        raise InvalidRequest(f"{what} does not compile: {error}", param=param) from error
    return whole or ""


def prompt_tail(model: Model, request: ValidRequest) -> str:
    """Returns the text of the prompt's last tokens."""
    pieces = map(model.tokenizer.token_bytes, request.prompt_token_ids[-_TAIL_TOKENS:])
    return b"".join(pieces).decode(errors="replace")


def as_choice(request: ValidRequest, choice: int, index: int) -> ValidRequest:
    """Derives a further choice from a prompt's first, with its own id and its own random draws.

    `choice` counts among the prompt's answers, and `index` among the whole request's.
    """
    if not index:
        return request
    sampling = Sampling(choice=choice)
    sampling.MergeFrom(request.sampling)
    arrival = replace(request.arrival, id=f"{request.arrival.id}-{index}")
    return replace(request, arrival=arrival, sampling=sampling)


def _check_goes_with_pictures(options: Options, adapter: Adapter | None) -> None:
    if options.echo and options.top_logprobs is not None:  # a decode node would compute them all
        raise InvalidRequest("A prompt with pictures has no logprobs.", param="echo")
    if adapter and adapter.changes_tower:
        raise InvalidRequest(
            f"The adapter {adapter.name} changes the vision tower, which takes no LoRA, so it "
            f"serves only text. {MERGE_INSTEAD}",
            param="model",
        )


def _sampling(options: Options, model: Model) -> Sampling:
    """Fills in the model's defaults, clamps the values for the nodes, and fixes the seed."""
    named = options.model_fields_set & SamplingOptions.model_fields.keys()
    chosen = model.sampling.model_copy(update={name: getattr(options, name) for name in named})
    biases = dict.fromkeys(model.suppressed_token_ids, -_LARGEST_BIAS) | options.logit_bias
    seed = options.seed
    return Sampling(
        temperature=chosen.temperature if chosen.temperature >= _SAMPLING_EPS else 0,
        top_p=max(chosen.top_p, _SAMPLING_EPS),
        top_k=max(chosen.top_k, 0),
        min_p=chosen.min_p,
        presence_penalty=chosen.presence_penalty,
        frequency_penalty=chosen.frequency_penalty,
        repetition_penalty=chosen.repetition_penalty,
        logit_bias={
            token_id: min(max(bias, -_LARGEST_BIAS), _LARGEST_BIAS)
            for token_id, bias in biases.items()
        },
        seed=secrets.randbits(64) if seed is None or seed == _ANY_SEED else seed % 2**64,
    )


def _truncated_length(options: Options, limit: int) -> int:
    count = options.truncate_prompt_tokens or 0
    return count if count > 0 else max(limit - (options.max_tokens or 1), 1)


def _fit_max_tokens(prompt_tokens: int, max_tokens: int | None, limit: int) -> int:
    """Returns the limit on output tokens. A request that does not fit the context is refused."""
    output = max(limit - prompt_tokens if max_tokens is None else max_tokens, 1)
    if prompt_tokens + output > limit:
        raise ContextExceeded(
            limit,
            f"The request needs {prompt_tokens + output}: "
            f"{prompt_tokens} of prompt and {output} of output.",
            needed=(prompt_tokens, output),
        )
    return output
