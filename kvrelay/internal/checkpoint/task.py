"""What a model is for: to generate text, to embed it, to score it, or to transcribe speech.

config.json does not always say. Qwen3-Embedding has a language model's architecture, and only
sentence-transformers' files show that its last token is to be pooled.
"""

import json
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.limits import text_model
from kvrelay.internal.checkpoint.speech import is_whisper
from kvrelay.internal.errors import SetupError

Task = Literal["generate", "embed", "score", "transcribe"]
ENCODER_TASKS = ("embed", "score")  # which prefill nodes do alone
Pooling = Literal["cls", "mean", "last"]
# The settings of each of sentence-transformers' modules, by the name of its class.
Modules = dict[str, dict[str, Any]]

# These number their positions from the padding token's id plus one.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "mpnet")
BIDIRECTIONAL = ("bert", "modernbert", *_OFFSET_POSITIONS)
_MODULES = ("Transformer", "Pooling", "Normalize", "LogitScore")
# Newer files name the mode. Older ones have a flag for each, such as pooling_mode_cls_token.
_POOLINGS: dict[str, Pooling] = {
    "cls": "cls",
    "cls_token": "cls",
    "mean": "mean",
    "mean_tokens": "mean",
    "lasttoken": "last",
}


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """How a model that embeds or scores is used."""

    task: Literal["embed", "score"]
    causal: bool  # it is a decoder, and not of BERT's kind
    pooling: Pooling
    max_tokens: int | None  # of an input, with its special tokens
    normalize: bool = False
    lowercase: bool = False
    prompts: dict[str, str] = field(default_factory=dict)  # by name. One goes before a text
    default_prompt_name: str | None = None
    # A language model scores by the logit of "yes" less that of "no". None for a classifier.
    yes_no_ids: tuple[int, int] | None = None

    def fingerprint(self) -> str:
        """Returns Fingerprint.encoder, which has the parts that a node applies."""
        return "/".join(map(str, (self.task, self.pooling, *(self.yes_no_ids or ()))))


def task_of(checkpoint: Checkpoint, wanted: Task | Literal["auto"] = "auto") -> Task:
    """Returns what --task asks for, or with "auto" what the model's files show."""
    config = checkpoint.config
    if is_whisper(config):
        if wanted not in ("auto", "transcribe"):
            raise SetupError(f"Whisper transcribes, and cannot {wanted}. Leave out --task.")
        return "transcribe"
    if wanted == "transcribe":
        raise SetupError("Only a model whose model_type is whisper can transcribe.")
    if wanted == "generate" and config.get("model_type") in BIDIRECTIONAL:
        raise SetupError(f"A {config['model_type']} model cannot generate. Leave out --task.")
    if wanted != "auto":
        return wanted
    modules = _read_modules(checkpoint)
    if "Pooling" in modules:
        return "embed"
    if "LogitScore" in modules or _is_classifier(config):
        return "score"
    return "embed" if config.get("model_type") in BIDIRECTIONAL else "generate"


def encoder_spec(
    checkpoint: Checkpoint, wanted: Task | Literal["auto"] = "auto"
) -> EncoderSpec | None:
    """Reads how the model embeds or scores. Returns None if it does neither."""
    task = task_of(checkpoint, wanted)
    if task == "generate" or task == "transcribe":
        return None
    modules = _read_modules(checkpoint)
    if unknown := [name for name in modules if name not in _MODULES]:
        raise SetupError(
            f"The model's modules.json has a {unknown[0]} module, which is not supported. "
            f"These are: {', '.join(_MODULES)}."
        )
    causal = checkpoint.config.get("model_type") not in BIDIRECTIONAL
    text = checkpoint.read_json("sentence_bert_config.json", required=False)
    prompts, default_prompt_name = _read_prompts(checkpoint)
    if any(prompts.values()) and modules.get("Pooling", {}).get("include_prompt") is False:
        raise SetupError("Pooling that leaves the prompt out (include_prompt) is not supported.")
    return EncoderSpec(
        task=task,
        causal=causal,
        pooling=_pooling(checkpoint, task, modules, causal),
        max_tokens=_max_tokens(checkpoint, text.get("max_seq_length")),
        # Without sentence-transformers' files, vectors have length 1, as OpenAI's clients expect.
        normalize=task == "embed" and ("Normalize" in modules or "Pooling" not in modules),
        lowercase=bool(text.get("do_lower_case")),
        prompts=prompts,
        default_prompt_name=default_prompt_name,
        yes_no_ids=_yes_no_ids(checkpoint, modules, causal) if task == "score" else None,
    )


def _is_classifier(config: dict[str, Any]) -> bool:
    named = "ForSequenceClassification" in str(config.get("architectures"))
    return named or "classifier_from_token" in config


def _read_modules(checkpoint: Checkpoint) -> Modules:
    if checkpoint.gguf:
        return checkpoint.gguf.sentence_modules()
    path = checkpoint.folder / "modules.json"
    if not path.exists():
        return {}
    try:
        folders = {
            module["type"].rpartition(".")[2]: PurePosixPath(module["path"])
            for module in json.loads(path.read_bytes())
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} is not a list of modules. Download it again.") from error
    return {
        name: checkpoint.read_json(str(folder / "config.json"))
        if name in ("Pooling", "LogitScore")
        else {}
        for name, folder in folders.items()
    }


def _read_prompts(checkpoint: Checkpoint) -> tuple[dict[str, str], str | None]:
    """Returns the prompts by name, and the name of the default one."""
    file = "config_sentence_transformers.json"
    usage = checkpoint.read_json(file, required=False)
    prompts = usage.get("prompts") or {}
    if type(prompts) is not dict or not all(type(each or "") is str for each in prompts.values()):
        raise SetupError(f"In {file}, prompts must be an object of strings.")
    default = usage.get("default_prompt_name")
    # sentence-transformers gives every model these two, empty unless its file has them.
    if default not in (None, "query", "document", *prompts):
        raise SetupError(f"In {file}, default_prompt_name is not one of the prompts.")
    return {name: prompt or "" for name, prompt in prompts.items()}, default


def _pooling(checkpoint: Checkpoint, task: Task, modules: Modules, causal: bool) -> Pooling:
    if task == "score" or "Pooling" not in modules:
        if causal:
            return "last"
        mean = task == "embed" or checkpoint.config.get("classifier_pooling") == "mean"
        return "mean" if mean else "cls"
    settings = modules["Pooling"]
    flagged = [
        key.removeprefix("pooling_mode_")
        for key, is_set in settings.items()
        if key.startswith("pooling_mode_") and is_set
    ]
    modes = settings.get("pooling_mode") or flagged or "mean"
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLINGS:
        raise SetupError(f"Pooling by {mode} is not supported. These are: cls, mean, lasttoken.")
    return _POOLINGS[mode]


def _max_tokens(checkpoint: Checkpoint, max_seq_length: object) -> int | None:
    """Returns the length that the model was trained for, which is often less than its positions."""
    config = checkpoint.config
    positions = text_model(config).context_limit
    if positions and config.get("model_type") in _OFFSET_POSITIONS:
        pad_token = 1 if config["model_type"] == "mpnet" else config.get("pad_token_id")
        positions -= (pad_token if type(pad_token) is int else 1) + 1
    tokenizer = checkpoint.read_json("tokenizer_config.json", required=False)
    trained = max_seq_length or tokenizer.get("model_max_length")
    # A tokenizer without a limit has 1e30.
    limits = [each for each in (positions, trained) if type(each) is int and 0 < each < 1 << 31]
    return min(limits, default=None)


def _yes_no_ids(checkpoint: Checkpoint, modules: Modules, causal: bool) -> tuple[int, int] | None:
    """Returns the tokens that a language model scores with, or None for a classifier."""
    config = checkpoint.config
    words = config.get("classifier_from_token")  # which vLLM's users give in --hf-overrides
    if _is_classifier(config) and not words:
        labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        if labels != 1:
            raise SetupError(f"This model classifies into {labels} labels. A reranker has one.")
        return None
    if not causal:
        raise SetupError("This model has no classifier, so it cannot score. Leave out --task.")
    if "LogitScore" in modules:
        ids = [modules["LogitScore"].get(key) for key in ("true_token_id", "false_token_id")]
    else:
        vocabulary = checkpoint.read_json("tokenizer.json")["model"]["vocab"]
        known = vocabulary if isinstance(vocabulary, dict) else {}
        ids = [known.get(word) for word in reversed(words or ["no", "yes"])]
    match ids:
        case [int(yes), int(no)]:
            return yes, no
    raise SetupError('To score, a language model needs a token for "yes" and one for "no".')
