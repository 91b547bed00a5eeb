"""An encoder's weights, under the same names however its checkpoint was saved."""

import torch

from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import as_floats
from engine.weights.formats.stored import Floats, Stored
from engine.weights.sources.gguf_source import GgufSource
from engine.weights.sources.source import Safetensors, Source
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.gguf.file import GgufFile
from kvrelay.internal.checkpoint.limits import text_model
from kvrelay.internal.errors import SetupError

# A model that is saved with a head has its other tensors in one of these modules.
_BODIES = ("model", "bert", "roberta", "mpnet")
_NOT_IN_THE_BODY = ("classifier", "head", "score", "lm_head", "language_model")
_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}  # of a norm's tensors


class EncoderFiles(Safetensors):
    """Puts all but the heads under `model.`, and makes `score.weight` from "yes" and "no"."""

    def __init__(self, checkpoint: Checkpoint, yes_no_ids: tuple[int, int] | None) -> None:
        super().__init__(checkpoint)
        self._yes_no_ids = yes_no_ids
        self._vocab_size = text_model(checkpoint.config).vocab_size or 0
        self._is_tied = checkpoint.config.get("tie_word_embeddings") is not False
        tensors = {_usual_name(name): tensor for name, tensor in self._files.items()}
        self._files.clear()
        self._files.update(tensors)

    def open(self, name: str, shape: tuple[int, int], index: int | None = None) -> Stored:
        if name != "score.weight" or not self._yes_no_ids:
            return super().open(name, shape, index)
        uses_embeddings = self._is_tied and not self.has("lm_head.weight")
        module = "model.embed_tokens" if uses_embeddings else "lm_head"
        return _yes_less_no(self, module, (self._vocab_size, shape[1]), self._yes_no_ids)


class EncoderGguf(GgufSource):
    """Makes `score.weight` likewise. llama.cpp saves a reranker's two rows as its classifier."""

    def __init__(
        self, file: GgufFile, config: dict[str, object], yes_no_ids: tuple[int, int] | None
    ) -> None:
        super().__init__(file, config)
        self._yes_no_ids = yes_no_ids

    def open(self, name: str, shape: tuple[int, int], index: int | None = None) -> Stored:
        if name != "score.weight" or not self._yes_no_ids or shape[0] > 1:
            return super().open(name, shape, index)
        if "cls.output.weight" in self._tensors:
            return _yes_less_no(self, "score", (2, shape[1]), (0, 1))
        module = "lm_head" if "output.weight" in self._tensors else "model.embed_tokens"
        vocab_size = self._tensors["token_embd.weight"].shape[0]
        return _yes_less_no(self, module, (vocab_size, shape[1]), self._yes_no_ids)

    def _used_tensors(self, names: set[str]) -> set[str]:
        """Counts the heads as used, since the task says which of them is."""
        heads = {name for name in self._tensors if name.startswith(("output.", "cls."))}
        return heads | super()._used_tensors(names - {"score.weight"})


def _yes_less_no(
    source: Source, module: str, shape: tuple[int, int], ids: tuple[int, int]
) -> Stored:
    """Returns one row of a head less another."""
    if max(ids) >= shape[0]:
        raise SetupError('The tokens for "yes" and "no" are outside the vocabulary.')
    head = source.open(f"{module}.weight", shape)
    yes, no = (
        as_floats(head.read(torch.tensor([token]), WeightFormat.FLOAT32), shape[1]) for token in ids
    )
    return Floats(lambda rows: (yes - no)[rows])


def _usual_name(name: str) -> str:
    parts = name.split(".")
    parts[-1] = _OLD_ENDINGS.get(parts[-1], parts[-1])
    if parts[0] in _BODIES:
        parts[0] = "model"
    elif parts[0] not in _NOT_IN_THE_BODY:
        parts.insert(0, "model")
    return ".".join(parts)
