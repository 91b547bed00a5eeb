"""Tokenises the inputs of a model that embeds or scores, as sentence-transformers does."""

from functools import cache

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.limits import text_model
from kvrelay.internal.checkpoint.task import EncoderSpec
from kvrelay.internal.errors import SetupError
from router.errors import ContextExceeded, InvalidRequest
from router.model.control_tokens import SEAM, ControlTokens
from router.model.frame import YES_NO_DOCUMENT, YES_NO_INSTRUCTION, YES_NO_QUERY, Frame
from router.model.tokenizer import Tokenizer
from router.requests.encoding import EmbedOptions, EncodeOptions, Inputs, PairOptions
from router.settings import RouterSettings

_FOREIGN_IDS = (
    "LangChain's OpenAIEmbeddings sends another tokenizer's ids by default. Set "
    "check_embedding_ctx_length=False there, so that it sends text."
)
_MAX_QUERY_TOKENS = 32_768  # that are read of a query which is to be cut
_CHARACTERS_PER_TOKEN = 8  # few texts have more
_UNSETTLED_TOKENS = 128  # the last ones of a cut text, which could change with what follows


class Encoder:
    """Its methods are slow for many inputs, and safe to call from any thread."""

    def __init__(
        self,
        spec: EncoderSpec,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        settings: RouterSettings,
    ) -> None:
        text = text_model(checkpoint.config)
        self.spec = spec
        self._tokenizer = tokenizer
        self._vocab_size = text.vocab_size or tokenizer.size
        self._width = text.config.get("hidden_size")
        self._auto_truncate = settings.auto_truncate
        self._control_tokens: ControlTokens | None = None  # None if any text may spell one
        if spec.task == "embed":
            self._frame = Frame.of_text(tokenizer)
        elif not spec.causal:
            self._frame = Frame.of_pair(tokenizer)
        elif text.config.get("model_type") == "qwen3" or settings.task == "score":
            self._frame = Frame.of_yes_no(tokenizer)
            if not settings.trust_special_tokens:
                special = [tokenizer.added_tokens[each] for each in tokenizer.special_ids]
                self._control_tokens = ControlTokens(special, markers=())
        else:
            raise SetupError(
                "Of the decoders that score, only Qwen3-Reranker's prompt is known. "
                "If this model was trained on that prompt too, give --task score."
            )

    def tokenize(self, options: EncodeOptions, limit: int) -> Inputs:
        """Returns the request's inputs, each of at most `limit` tokens, or raises."""
        if isinstance(options, EmbedOptions):
            return self._tokenize_inputs(options, limit)
        assert isinstance(options, PairOptions)
        return self._tokenize_pairs(options, limit)

    def _tokenize_inputs(self, options: EmbedOptions, limit: int) -> Inputs:
        if self._width and (options.dimensions or 0) > self._width:
            message = f"dimensions: This model's embeddings have only {self._width}."
            raise InvalidRequest(message, param="dimensions")
        prompt = self._prompt(options.prompt_name)
        frame = Frame() if options.add_special_tokens is False else self._frame
        room = _room(options, frame, limit)
        inputs = Inputs()
        for index, each in enumerate(options.input):
            if isinstance(each, str):
                token_ids = self._leading_tokens(prompt + each, room)
            else:
                token_ids = self._unframed(each, frame, options)
            if len(token_ids) > room and not self._truncates(options):
                raise _too_long(f"Input {index}", len(token_ids) + frame.size, limit)
            if not (token_ids or frame.size):
                raise InvalidRequest(f"Input {index} has no tokens.", param="input")
            inputs.append(frame.around(token_ids[:room]))
        return inputs

    def _tokenize_pairs(self, options: PairOptions, limit: int) -> Inputs:
        if options.instruction is not None and not self.spec.causal:
            raise InvalidRequest("This model takes no instruction.", param="instruction")
        frame = self._frame
        room = _room(options, frame, limit)
        truncates = self._truncates(options) or options.max_tokens_per_doc is not None
        # Which of two texts is the longer decides how they are cut, so both are read that far.
        most = max(room, _MAX_QUERY_TOKENS) if truncates else room

        most_per_document = options.max_tokens_per_doc
        if most_per_document and self.spec.causal:
            most_per_document += len(self._tokens(YES_NO_DOCUMENT.format(document="").rstrip()))

        @cache
        def query_tokens(query: str) -> list[int]:
            return self._leading_tokens(self._query_text(query, options.instruction), most)

        inputs = Inputs()
        for index, (query, document) in enumerate(options.pairs()):
            first = query_tokens(query)
            text = YES_NO_DOCUMENT.format(document=document) if self.spec.causal else document
            second = self._leading_tokens(text, max(room, len(first)))[:most_per_document]
            length = len(first) + len(second)
            if length > room:
                if not truncates:
                    raise _too_long(
                        f"Document {index}, with the query,", length + frame.size, limit
                    )
                first, second = _cut_longest_first(first, second, room)
            inputs.append(frame.around(first, second), frame.token_types(first, second))
        return inputs

    def _truncates(self, options: EncodeOptions) -> bool:
        asked = options.truncate_prompt_tokens
        return self._auto_truncate if asked is None else asked != 0

    def _prompt(self, name: str | None) -> str:
        """Returns the prompt of that name, or for None the model's default one."""
        prompts = self.spec.prompts
        if name is None:
            return prompts.get(self.spec.default_prompt_name or "", "")
        if name not in prompts:
            known = ", ".join(prompts) or "none"
            message = f"This model has no prompt named {name[:50]!r}. It has: {known}."
            raise InvalidRequest(message, param="prompt_name")
        return prompts[name]

    def _query_text(self, query: str, instruction: str | None) -> str:
        default = self._prompt(None)
        if not self.spec.causal:
            return default + query
        instruction = instruction or default or YES_NO_INSTRUCTION
        return YES_NO_QUERY.format(instruction=instruction, query=query)

    def _leading_tokens(self, text: str, count: int) -> list[int]:
        """Returns the text's tokens. Of a long text it returns only some, but more than `count`."""
        characters = _CHARACTERS_PER_TOKEN * (count + _UNSETTLED_TOKENS)
        while characters < len(text):
            settled = self._tokens(text[:characters])[:-_UNSETTLED_TOKENS]
            if len(settled) > count:
                return settled
            characters *= 4
        return self._tokens(text)

    def _tokens(self, text: str) -> list[int]:
        if self.spec.lowercase:
            text = text.lower()
        pieces = self._control_tokens.seamed(text).split(SEAM) if self._control_tokens else [text]
        return self._tokenizer.encode_pieces(pieces, add_special_tokens=False)

    def _unframed(self, token_ids: list[int], frame: Frame, options: EmbedOptions) -> list[int]:
        """Checks a client's own token ids, and returns them without the frame.

        Another tokenizer's ids may all be in the vocabulary, and would give a vector that means
        nothing. The frame's absence gives them away.
        """
        if options.prompt_name is not None:
            raise InvalidRequest("prompt_name needs text, not token ids.", param="prompt_name")
        if not token_ids:
            raise InvalidRequest("input: A list of token ids is empty.", param="input")
        if max(token_ids) >= self._vocab_size:
            raise InvalidRequest(
                f"input: Token id {max(token_ids)} is outside the vocabulary, "
                f"0 to {self._vocab_size - 1}. {_FOREIGN_IDS}",
                param="input",
            )
        inside = frame.inside(token_ids)
        if inside is None and options.add_special_tokens is None:
            shape = ", ".join(map(str, [*frame.before, "...", *frame.after]))
            raise InvalidRequest(
                f"input: The token ids lack this model's special tokens, as in [{shape}]. "
                f"{_FOREIGN_IDS} If the ids are this model's, set add_special_tokens: true to have "
                "those added, or false to do without.",
                param="input",
            )
        return token_ids if inside is None else inside


def _room(options: EncodeOptions, frame: Frame, limit: int) -> int:
    """Counts the tokens of text that an input may have beside its frame."""
    asked = options.truncate_prompt_tokens or 0
    length = min(asked, limit) if asked > 0 else limit
    if length <= frame.size:
        raise InvalidRequest(
            f"{length} tokens leave no room beside the model's {frame.size} special ones.",
            param="truncate_prompt_tokens",
        )
    return length - frame.size


def _cut_longest_first(
    first: list[int], second: list[int], room: int
) -> tuple[list[int], list[int]]:
    """Cuts the longer text until both fit or are as long, and then both, as transformers does."""
    shorter = min(len(first), len(second), room // 2)
    if len(first) <= len(second):
        return first[:shorter], second[: room - shorter]
    return first[: room - shorter], second[:shorter]


def _too_long(what: str, length: int, limit: int) -> ContextExceeded:
    return ContextExceeded(
        limit,
        f"{what} has at least {length}. Split it, or have its end cut off: send "
        '"truncate_prompt_tokens": -1, or start the server with --auto-truncate.',
    )
