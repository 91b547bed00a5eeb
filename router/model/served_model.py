"""What a router knows of the model that it serves: everything but the weights."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kvrelay.internal.checkpoint.adapters import Adapter, open_adapters, refuse_adapters
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.limits import text_model
from kvrelay.internal.checkpoint.task import Task, encoder_spec
from kvrelay.internal.checkpoint.weight_files import sample_digest
from kvrelay.internal.grammar.compiler import Grammars
from kvrelay.internal.pictures.preprocessing import Preprocessing
from kvrelay.v1.common_pb2 import Fingerprint
from router.errors import ContextExceeded, InvalidRequest, NotFound
from router.model.control_tokens import SEAM, ControlTokens
from router.model.dialect import Dialect, read_back
from router.model.encoder import Encoder
from router.model.long_text import decode_in_slices
from router.model.sampling_defaults import sampling_defaults, suppressed_token_ids
from router.model.template import ChatTemplate
from router.model.tokenizer import Tokenizer
from router.requests.chat import Chat
from router.requests.json_body import MAX_COMMAS
from router.requests.options import SamplingOptions
from router.requests.request import Prompt
from router.requests.schema import Json
from router.settings import RouterSettings

# Bounds the work for a prompt that need not fit the context, to be counted or truncated.
_MAX_TOKENS = 500_000
# Bounds the text of more token ids than a JSON body can have, which only gRPC can send.
_MAX_TEXT_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class Model:
    names: tuple[str, ...]  # what clients may call it
    adapters: Mapping[str, Adapter]  # by the names that clients call them
    root: str  # the Hugging Face id or the folder
    fingerprint: Fingerprint
    tokenizer: Tokenizer
    template: ChatTemplate | None
    tool_template: ChatTemplate | None  # takes the other's place in a chat with tools
    template_defaults: Json
    dialect: Dialect
    control_tokens: ControlTokens | None  # None if any text may spell one
    grammars: Grammars
    sampling: SamplingOptions
    vocab_size: int
    eos_token_ids: frozenset[int]
    suppressed_token_ids: frozenset[int]
    max_positions: int | None
    encoder: Encoder | None  # None if it generates
    pictures: Preprocessing | None  # None if it takes none

    @classmethod
    def load(cls, settings: RouterSettings) -> "Model":
        checkpoint = Checkpoint.of(settings, weights=False)
        spec = encoder_spec(checkpoint, settings.task)
        fingerprint = Fingerprint(
            config=checkpoint.config_digest(),
            tokenizer=checkpoint.tokenizer_digest(),
            weight_sample="" if settings.load_format == "dummy" else sample_digest(checkpoint),
            encoder=spec.fingerprint() if spec else "",
        )
        tokenizer = Tokenizer.load(checkpoint)
        grammars = Grammars(checkpoint)
        template = ChatTemplate.load(checkpoint, settings.chat_template)
        tool_template = None if settings.chat_template else ChatTemplate.load_for_tools(checkpoint)
        sources = "\n".join(each.source for each in (template, tool_template) if each)
        parsers = settings.tool_call_parser, settings.reasoning_parser
        dialect = Dialect.detect(sources, tokenizer, *parsers)
        model = cls(
            names=settings.model_names,
            adapters=_open_adapters(settings, generates=not spec),
            root=settings.model_root or settings.model,
            fingerprint=fingerprint,
            tokenizer=tokenizer,
            template=template,
            tool_template=tool_template,
            control_tokens=None,
            template_defaults=json.loads(settings.default_chat_template_kwargs),
            dialect=dialect,
            grammars=grammars,
            sampling=sampling_defaults(checkpoint, settings),
            vocab_size=grammars.vocab_size,
            eos_token_ids=grammars.eos_token_ids,
            suppressed_token_ids=suppressed_token_ids(checkpoint, grammars.vocab_size),
            max_positions=spec.max_tokens if spec else text_model(checkpoint.config).context_limit,
            encoder=Encoder(spec, checkpoint, tokenizer, settings) if spec else None,
            pictures=None,
        )
        if template or tool_template:
            dialect = read_back.checked(dialect, model.render, named=bool(parsers[0]))
        model = replace(model, dialect=dialect)
        if settings.trust_special_tokens:
            return model
        return replace(model, control_tokens=model.find_control_tokens())

    @property
    def name(self) -> str:
        """The name that replies and metrics carry."""
        return self.names[0]

    @property
    def all_names(self) -> tuple[str, ...]:
        """Its own names, and then its adapters'."""
        return (*self.names, *self.adapters)

    def reply_name(self, asked: str) -> str:
        """Returns the name in the reply to a request for the model `asked`."""
        return asked if asked in self.adapters else self.name

    def root_of(self, name: str) -> str:
        return self.adapters[name].root if name in self.adapters else self.root

    @property
    def task(self) -> Task:
        return self.encoder.spec.task if self.encoder else "generate"

    def find_control_tokens(self) -> ControlTokens:
        """Returns the special tokens, and any other that the template frames a turn with.

        DeepSeek's token for the user's turn, for one, is not marked as special.
        """
        tokenizer = self.tokenizer
        markers = self.dialect.markers
        templates = [each for each in (self.template, self.tool_template) if each]
        framing = "".join(each.sample() for each in templates)
        spellings = [
            text
            for token_id, text in tokenizer.added_tokens.items()
            if token_id in tokenizer.special_ids
            or (text in framing and text not in markers and not text.isspace())
        ]
        spellings += [text for text in markers if any(t.cuts_text_at(text) for t in templates)]
        return ControlTokens(spellings, markers)

    def check_name(self, name: str) -> None:
        if name and name not in self.all_names:
            served = " or ".join(map(repr, self.all_names))
            raise NotFound(
                f"The model {name[:200]!r} is not served here. The served one is {served}.",
                param="model",
                code="model_not_found",
            )

    def check_token_ids(self, token_ids: Sequence[int], param: str) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.vocab_size:
                raise InvalidRequest(
                    f"{param}: Token id {token_id} is outside the vocabulary, "
                    f"0 to {self.vocab_size - 1}.",
                    param=param,
                )

    def encode(
        self, prompt: Prompt, limit: int | None = None, add_special_tokens: bool | None = None
    ) -> list[int]:
        """Returns the prompt's token ids. `limit` is the context, if they must fit in it.

        It is slow for a long prompt, and safe to call from any thread.
        """
        if isinstance(prompt, list):
            self.check_token_ids(prompt, "prompt")
            return prompt
        is_text = isinstance(prompt, str)
        pieces = (
            [prompt] if isinstance(prompt, str) else self.render(self.dialect, prompt).split(SEAM)
        )
        text = "".join(pieces)
        most = limit or _MAX_TOKENS
        if len(pieces) > most or self.tokenizer.surely_exceeds(text, most):
            if limit:
                raise ContextExceeded(limit, f"A prompt of {len(text)} characters has more.")
            raise InvalidRequest(f"The prompt has more than {_MAX_TOKENS} tokens.")
        if add_special_tokens is None:
            add_special_tokens = is_text  # a template writes its own BOS
        if not text:
            return []
        return self.tokenizer.encode_pieces(pieces, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the text of a client's tokens. It is slow for many, and safe in any thread."""
        self.check_token_ids(token_ids, "tokens")
        sizes = map(len, map(self.tokenizer.token_bytes, token_ids))
        if len(token_ids) > MAX_COMMAS and sum(sizes) > _MAX_TEXT_BYTES:
            raise InvalidRequest(
                f"The tokens spell more than {_MAX_TEXT_BYTES} bytes. "
                f"Send at most {MAX_COMMAS} at a time.",
                param="tokens",
            )
        return decode_in_slices(token_ids, self.tokenizer.decode)

    def render(self, dialect: Dialect, chat: Chat) -> str:
        """Returns the chat's prompt, with its past calls as that dialect has them.

        It has a SEAM inside each control token that must stay text.
        """
        template = self.tool_template if chat.tools and self.tool_template else self.template
        if template is None:
            raise InvalidRequest(
                f"{self.name} has no chat template. "
                "Use /v1/completions, or start the server with --chat-template.",
                param="messages",
            )
        variables = self.template_defaults | chat.template_variables()
        continues = chat.continue_final_message
        if self.control_tokens:
            variables = self.control_tokens.as_text(variables, continue_final_message=continues)
        if isinstance(effort := variables.get("reasoning_effort"), str):
            variables["reasoning_effort"] = dialect.nearest_effort(effort)
        variables["messages"] = dialect.history(variables["messages"])
        prompt = template.render(variables, continue_final_message=continues)
        if variables.get("enable_thinking") is False and variables["add_generation_prompt"]:
            return dialect.without_thought(prompt)
        return prompt


def _open_adapters(settings: RouterSettings, *, generates: bool) -> dict[str, Adapter]:
    """Opens the adapters of --lora-modules, and returns them by name."""
    if not generates:
        refuse_adapters(settings.lora_modules)
    return {adapter.name: adapter for adapter in open_adapters(settings.lora_modules)}
