"""Writes a folder for `--load-format dummy`: a config of a given shape, and SmolLM2's tokenizer."""

import argparse
import json
import shutil
from pathlib import Path

from benchmarks.lib.report import SMOLLM2
from kvrelay.internal.checkpoint.checkpoint import Checkpoint

# Changes to SmolLM2-135M's config.
SHAPES = {
    # Llama 3.2 1B's layers, with the smaller vocabulary.
    "1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "long": {"num_hidden_layers": 4, "max_position_embeddings": 65536},
}


def write_dummy(shape: str, folder: Path) -> None:
    base = Checkpoint.find(SMOLLM2, weights=False)
    folder.mkdir(parents=True, exist_ok=True)
    for path in base.folder.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    (folder / "config.json").write_text(json.dumps(base.config | SHAPES[shape], indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", action="store_true", help="also save some, for the peers")
    args = parser.parse_args()
    write_dummy(args.shape, args.folder)
    if args.weights:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.from_pretrained(args.folder)
        model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
        model.save_pretrained(args.folder)


if __name__ == "__main__":
    main()
