"""All that is done to a request before it is routed. It runs in a thread, or in a helper."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from router.errors import ContextExceeded, InvalidRequest, PicturesNotTaken
from router.media.pictures import PictureReader
from router.model.preprocessing import checked_grammar, validate
from router.model.served_model import Model
from router.requests.chat import Chat
from router.requests.encoding import EncodeOptions, Inputs
from router.requests.options import Options
from router.requests.request import Arrival, Prompt, ValidRequest
from router.requests.schema import Schema

S = TypeVar("S", bound=Schema)

# Parses a front's raw request. It must pickle, as a `partial` of a module's function does.
Reader = Callable[[], tuple[Options, Sequence[Prompt]]]
EncodeReader = Callable[[], EncodeOptions]

# The fields of any body that hold its prompt. As objects, they take many times the body's size.
_PROMPT_FIELDS = {"prompt", "messages", "input", "system", "documents"}


@dataclass(frozen=True)
class Prepared:
    requests: list[ValidRequest]  # each prompt's first choice
    chat: Chat | None  # without its messages. A chat is always the only prompt
    lacks_grammar: bool


def prepare(
    model: Model,
    *,
    read: Reader,
    pictures: PictureReader,
    arrival: Arrival,
    limit: int,
    max_choices: int,
    large: bool,
) -> Prepared:
    """Parses, checks and tokenises a request. A `large` one has its grammar compiled here too."""
    options, prompts = read()
    model.check_name(options.model)
    if len(prompts) * options.n > max_choices:
        raise InvalidRequest(f"Prompts times n must be at most {max_choices}.", param="n")
    prompts = [with_pictures(model, each, pictures) for each in prompts]
    kept = _without_prompt(options)
    try:
        requests = [validate(model, arrival, each, kept, limit) for each in prompts]
    except ContextExceeded as error:
        error.mention_own_limit(model.max_positions)
        raise
    if large:  # a list takes ten times the memory, for as long as the request is open
        requests = [replace(r, prompt_token_ids=array("I", r.prompt_token_ids)) for r in requests]
    chat = _without_prompt(prompts[0]) if isinstance(prompts[0], Chat) else None
    tools = chat.tool_use() if chat else None
    constrained = bool(options.structured_outputs or (tools and tools.enforced))
    prepared = Prepared(requests, chat, lacks_grammar=constrained)
    return with_grammar(model, prepared) if constrained and large else prepared


def with_pictures(model: Model, prompt: Prompt, reader: PictureReader) -> Prompt:
    """Returns the prompt with its pictures checked. For a model that takes none, they are notes."""
    if not isinstance(prompt, Chat) or not (sources := prompt.picture_sources()):
        return prompt
    if model.pictures:
        return prompt.with_pictures(reader.read(sources))
    if refused := next((each for each in sources if each.refusable), None):
        message = f"Pictures ({refused.kind}) are not supported by the model {model.name!r}."
        raise PicturesNotTaken(f"{message} {model.picture_refusal}".strip(), param=refused.param)
    return prompt


def with_grammar(model: Model, prepared: Prepared) -> Prepared:
    grammar = checked_grammar(model, prepared.chat or "", prepared.requests[0])
    requests = [replace(request, grammar=grammar) for request in prepared.requests]
    return Prepared(requests, prepared.chat, lacks_grammar=False)


def prepare_inputs(model: Model, *, read: EncodeReader, limit: int) -> tuple[EncodeOptions, Inputs]:
    """Parses, checks and tokenises a request to embed or to score."""
    options = read()
    model.check_name(options.model)
    assert model.encoder
    inputs = model.encoder.tokenize(options, limit)
    return options.without_texts(), inputs


def _without_prompt(body: S) -> S:
    names = _PROMPT_FIELDS & type(body).model_fields.keys()
    return body.model_copy(update={name: [] for name in names})
