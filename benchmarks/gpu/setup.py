"""What the parts share: their models, and how their figures are judged and kept."""

import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

Row = dict[str, Any]

_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
_SHAPES = {
    "8b": (32, 4096, 14336, 32, 8, 128256),  # Llama 3.1 8B
    "1.7b": (24, 2048, 8192, 32, 32, 49152),  # SmolLM2 1.7B
    "small": (4, 1024, 2816, 8, 2, 32000),
    "tiny": (1, 32, 64, 2, 1, 256),
}


class Setup(NamedTuple):
    device: str  # "host" for a part that uses no card
    profile: bool
    cache_dir: str = ""  # of packed weights, which the parts share
    alone: Event | None = None  # set once no other part is running

    @property
    def is_trial(self) -> bool:
        return self.device == "cpu"

    def config(self, shape: str) -> dict[str, Any]:
        sizes = dict(zip(_KEYS, _SHAPES["tiny" if self.is_trial else shape], strict=True))
        return {"model_type": "llama", "max_position_embeddings": 16384, **sizes}

    def judge(self, met: bool) -> bool | None:
        """A trial's speed says nothing."""
        return None if self.is_trial else met

    def wait_until_alone(self) -> None:
        if self.alone:
            self.alone.wait()

    def device_flag(self) -> str:
        """In a trial, commands ask for a CUDA card and get the stand-in."""
        return "--device=cuda" if self.is_trial else f"--device={self.device}"

    def serve_flags(self) -> list[str]:
        return [
            "--load-format=dummy",
            self.device_flag(),
            "--disaggregate=always",
            f"--cache-dir={self.cache_dir}",
        ]


@contextmanager
def model_folder(config: dict[str, Any]) -> Iterator[Path]:
    """Makes a folder for `--load-format dummy`. Its tokenizer spells a token as its number."""
    words = {str(token): token for token in range(config["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        tokenizer.save(str(folder / "tokenizer.json"))
        yield folder


def random_prompt(config: dict[str, Any], length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(config["vocab_size"]), k=length)
