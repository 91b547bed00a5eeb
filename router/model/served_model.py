"""What a router knows of the model that it serves: everything but the weights."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kvrelay.internal.checkpoint.adapters import Adapter, open_adapters, refuse_adapters
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.limits import text_model
from kvrelay.internal.checkpoint.speech import TRANSCRIBE, is_whisper, speech_spec
from kvrelay.internal.checkpoint.task import Task, encoder_spec
from kvrelay.internal.checkpoint.weight_files import sample_digest
from kvrelay.internal.errors import SetupError
from kvrelay.internal.grammar.compiler import Grammars
from kvrelay.internal.pictures.preprocessing import (
    NO_TOWER_IN_GGUF,
    Preprocessing,
    read_preprocessing,
)
from kvrelay.v1.common_pb2 import Fingerprint
from router.errors import ContextExceeded, InvalidRequest, NotFound
from router.model.chat.template import ChatTemplate
from router.model.control_tokens import SEAM, ControlTokens
from router.model.dialect import Dialect, read_back
from router.model.encoder import Encoder
from router.model.long_text import decode_in_slices
from router.model.pictures import (
    EncodedPrompt,
    PromptPictures,
    picture_tokens,
    pictures_of,
    with_marks,
)
from router.model.sampling_defaults import sampling_defaults, suppressed_token_ids
from router.model.speech.transcriber import Transcriber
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
    encoder: Encoder | None  # if it embeds or scores
    transcriber: Transcriber | None
    pictures: Preprocessing | None  # None if it takes none
    picture_refusal: str  # why not, if its family does

    @classmethod
    def load(cls, settings: RouterSettings) -> "Model":
        checkpoint = Checkpoint.of(settings, weights=False)
        spec = encoder_spec(checkpoint, settings.task)
        speech = speech_spec(checkpoint) if is_whisper(checkpoint.config) else None
        fingerprint = Fingerprint(
            config=checkpoint.config_digest(),
            tokenizer=checkpoint.tokenizer_digest(),
            weight_sample="" if settings.load_format == "dummy" else sample_digest(checkpoint),
            encoder=spec.fingerprint() if spec else TRANSCRIBE if speech else "",
        )
        tokenizer = Tokenizer.load(checkpoint)
        grammars = Grammars(checkpoint)
        pictures, picture_refusal = _read_pictures(checkpoint, settings, tokenizer)
        placeholder = pictures.processor.placeholder if pictures else ""
        template = ChatTemplate.load(checkpoint, settings.chat_template, placeholder)
        tool_template = None
        if not settings.chat_template:
            tool_template = ChatTemplate.load_for_tools(checkpoint, placeholder)
        sources = "\n".join(each.source for each in (template, tool_template) if each)
        parsers = settings.tool_call_parser, settings.reasoning_parser
        dialect = Dialect.detect(sources, tokenizer, *parsers)
        model = cls(
            names=settings.model_names,
            adapters=_open_adapters(settings, generates=not (spec or speech)),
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
            transcriber=Transcriber(speech, tokenizer) if speech else None,
            pictures=pictures,
            picture_refusal=picture_refusal,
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
        if self.transcriber:
            return "transcribe"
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
        if self.pictures:
            spellings += [
                self.pictures.processor.placeholder,
                self.pictures.processor.feature_token,
            ]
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
        return self.encode_with_pictures(prompt, limit, add_special_tokens).token_ids

    def encode_with_pictures(
        self, prompt: Prompt, limit: int | None = None, add_special_tokens: bool | None = None
    ) -> EncodedPrompt:
        """Does the same, and also says where a chat's pictures lie."""
        if isinstance(prompt, list):
            self.check_token_ids(prompt, "prompt")
            return EncodedPrompt(prompt)
        if add_special_tokens is None:
            add_special_tokens = isinstance(prompt, str)  # a template writes its own BOS
        if isinstance(prompt, str):
            return EncodedPrompt(self._tokenize([prompt], limit, add_special_tokens))
        text = self.render(self.dialect, prompt)
        if not (self.pictures and (pictures := pictures_of(prompt))):
            return EncodedPrompt(self._tokenize(text.split(SEAM), limit, add_special_tokens))
        placed = PromptPictures(self.pictures, pictures, text)
        if limit and placed.num_features > limit:
            raise ContextExceeded(limit, f"The pictures alone take {placed.num_features}.")
        token_ids = self._tokenize(placed.text.split(SEAM), limit, add_special_tokens)
        feature_id = self.tokenizer.token_id(self.pictures.processor.feature_token)
        assert feature_id is not None
        return EncodedPrompt(token_ids, placed.locate(token_ids, feature_id))

    def _tokenize(
        self, pieces: list[str], limit: int | None, add_special_tokens: bool
    ) -> list[int]:
        text = "".join(pieces)
        most = limit or _MAX_TOKENS
        if len(pieces) > most or self.tokenizer.surely_exceeds(text, most):
            if limit:
                raise ContextExceeded(limit, f"A prompt of {len(text)} characters has more.")
            raise InvalidRequest(f"The prompt has more than {_MAX_TOKENS} tokens.")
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

        It has a SEAM inside each control token that must stay text, and a mark for each picture.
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
        if self.pictures and pictures_of(chat):
            variables = with_marks(variables, chat)
            variables = picture_tokens(self.pictures.processor).as_text_throughout(variables)
        if self.control_tokens:
            variables = self.control_tokens.as_text(variables, continue_final_message=continues)
        if isinstance(effort := variables.get("reasoning_effort"), str):
            variables["reasoning_effort"] = dialect.nearest_effort(effort)
        variables["messages"] = dialect.history(variables["messages"])
        prompt = template.render(variables, continue_final_message=continues)
        if variables.get("enable_thinking") is False and variables["add_generation_prompt"]:
            return dialect.without_thought(prompt)
        return prompt


def _read_pictures(
    checkpoint: Checkpoint, settings: RouterSettings, tokenizer: Tokenizer
) -> tuple[Preprocessing | None, str]:
    """Returns how the model takes pictures, or else why one that has a tower does not."""
    if checkpoint.gguf:  # which names only its language model's family
        return None, NO_TOWER_IN_GGUF
    try:
        pictures = read_preprocessing(checkpoint, settings)
    except SetupError as error:  # its text is still served
        return None, str(error)
    if pictures and tokenizer.token_id(pictures.processor.feature_token) is None:
        return None, f"Its tokenizer lacks the token {pictures.processor.feature_token}."
    return pictures, ""


def _open_adapters(settings: RouterSettings, *, generates: bool) -> dict[str, Adapter]:
    """Opens the adapters of --lora-modules, and returns them by name."""
    if not generates:
        refuse_adapters(settings.lora_modules)
    return {adapter.name: adapter for adapter in open_adapters(settings.lora_modules)}
