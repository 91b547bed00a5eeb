"""What a router knows of the model that it serves: everything but the weights."""

from dataclasses import dataclass

from kvrelay.internal.checkpoint import Checkpoint
from kvrelay.internal.weight_files import sample_digest
from kvrelay.v1.common_pb2 import Fingerprint
from router.errors import ContextExceeded, InvalidRequest
from router.request import Chat, Prompt
from router.settings import RouterSettings
from router.text.template import ChatTemplate, special_tokens
from router.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str  # what clients call it
    root: str  # the Hugging Face id or the folder
    fingerprint: Fingerprint
    tokenizer: Tokenizer
    template: ChatTemplate | None
    vocab_size: int
    eos_token_ids: frozenset[int]
    max_positions: int | None

    @classmethod
    def load(cls, settings: RouterSettings) -> "Model":
        checkpoint = Checkpoint.find(settings.model, settings.revision, weights=False)
        fingerprint = Fingerprint(
            config=checkpoint.config_digest(),
            tokenizer=checkpoint.tokenizer_digest(),
            weight_sample="" if settings.load_format == "dummy" else sample_digest(checkpoint),
        )
        tokenizer = Tokenizer.load(checkpoint)
        return cls(
            name=settings.model_name,
            root=settings.model_root or settings.model,
            fingerprint=fingerprint,
            tokenizer=tokenizer,
            template=ChatTemplate.load(checkpoint, settings.chat_template),
            vocab_size=checkpoint.config.get("vocab_size", tokenizer.size),
            eos_token_ids=_eos_token_ids(checkpoint, tokenizer),
            max_positions=checkpoint.config.get("max_position_embeddings"),
        )

    def encode(self, prompt: Prompt, limit: int | None = None) -> list[int]:
        """The prompt's token ids. Slow for a long one, and safe to call from any thread."""
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        token_ids = prompt if isinstance(prompt, list) else self._tokenize(prompt, limit)
        if not token_ids:
            raise InvalidRequest("The prompt is empty.", param=param)
        for token_id in (min(token_ids), max(token_ids)):
            if not 0 <= token_id < self.vocab_size:
                raise InvalidRequest(
                    f"Token id {token_id} is outside the vocabulary, 0 to {self.vocab_size - 1}.",
                    param=param,
                )
        return token_ids

    def _tokenize(self, prompt: str | Chat, limit: int | None) -> list[int]:
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        if limit and self.tokenizer.surely_exceeds(text, limit):
            raise ContextExceeded(limit, f"A prompt of {len(text)} characters has more.")
        # A template writes its own BOS.
        special = isinstance(prompt, str)
        return self.tokenizer.encode(text, add_special_tokens=special) if text else []

    def _render(self, chat: Chat) -> str:
        if self.template is None:
            raise InvalidRequest(
                f"{self.name} has no chat template. "
                "Use /v1/completions, or start the server with --chat-template.",
                param="messages",
            )
        return self.template.render(chat.messages)


def _eos_token_ids(checkpoint: Checkpoint, tokenizer: Tokenizer) -> frozenset[int]:
    """All that any file names: tuned models often list their end-of-turn token in only one."""
    token_ids: set[int] = set()
    for file in ("generation_config.json", "config.json"):
        named = checkpoint.read_json(file, required=False).get("eos_token_id")
        token_ids.update([named] if isinstance(named, int) else named or [])
    text = special_tokens(checkpoint).get("eos_token")
    if text and (token_id := tokenizer.token_id(text)) is not None:
        token_ids.add(token_id)
    return frozenset(token_ids)
