"""Converts checkpoints with llama.cpp's own code, without their tokenizers.

That has its own `gguf` package, so it runs in another process, which is this file as a script.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")  # a folder that holds convert_hf_to_gguf.py


def convert(folders):
    """Writes model.gguf, in float32, into each folder."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([SOURCE, f"{SOURCE}/gguf-py"])}
    subprocess.run([sys.executable, "-P", __file__, *folders], env=variables, check=True)


def _convert(folder):
    import conversion
    import gguf

    config = json.loads((folder / "config.json").read_text())
    kind = conversion.get_model_class(config["architectures"][0])
    if "Qwen" in kind.__name__:
        kind.no_mtp = True  # transformers saves no such layer
    model = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", eager=True)
    getattr(model, "impl", model).set_vocab = lambda: None
    # Gemma's embeddings are cut to the size of its tokenizer.
    size = config.get("text_config", config)["vocab_size"]
    tokenizer = {"model": {"vocab": [""] * size}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    model.write()
    (folder / "tokenizer.json").unlink()


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        _convert(Path(argument))
