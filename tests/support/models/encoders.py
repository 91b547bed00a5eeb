"""Random checkpoints of models that embed or score, and transformers as their oracle."""

import json
import string

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

_CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation
# RoBERTa and MPNet pad with token 1.
_WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "no", "yes", *_CHARACTERS]
VOCABULARY = {word: id_ for id_, word in enumerate([*_WORDS, *(f"##{c}" for c in _CHARACTERS)])}
TINY_ENCODER = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 64,
    "intermediate_size": 144,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,  # large enough that the output depends on the whole input
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_CLASSES = {
    "embed": AutoModel,
    "score": AutoModelForSequenceClassification,
    "yes_no": AutoModelForCausalLM,
}


def save_encoder(folder, model_type="bert", task="embed", pooling="mean", **config):
    """Saves a random model, with a tokenizer that has a token for each letter.

    The task "yes_no" is a language model that scores. `pooling` is for the task "embed".
    """
    if model_type == "modernbert":
        config = {"cls_token_id": 0, "sep_token_id": 2} | config
    torch.manual_seed(0)
    settings = AutoConfig.for_model(model_type, num_labels=1, **TINY_ENCODER | config)
    model = _CLASSES[task].from_config(settings)
    for parameter in model.parameters():
        # Norms start as ones and biases as zeros, which would hide a mix-up.
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) * 0.2
    model.save_pretrained(folder)
    _tokenizer().save(str(folder / "tokenizer.json"))
    if task == "embed":
        _save_module(folder, "Pooling", {"pooling_mode": pooling.replace("last", "lasttoken")})
    if task == "yes_no":
        ids = {"true_token_id": VOCABULARY["yes"], "false_token_id": VOCABULARY["no"]}
        _save_module(folder, "LogitScore", ids)
    return folder


def oracle_outputs(folder, inputs, task="embed", pooling="mean"):
    """What transformers gives for each input alone, [input, width]. An input is (ids, types)."""
    model = _CLASSES[task].from_pretrained(folder, dtype="float32").eval().requires_grad_(False)
    rows = []
    for tokens, token_types in inputs:
        types = {"token_type_ids": torch.tensor([token_types])} if token_types else {}
        output = model(torch.tensor([tokens]), **types)
        if task == "embed":
            states = output.last_hidden_state[0]
            rows.append({"mean": states.mean(0), "cls": states[0], "last": states[-1]}[pooling])
        elif task == "score":
            rows.append(output.logits[0])
        else:
            last = output.logits[0, -1]
            rows.append(last[[VOCABULARY["yes"]]] - last[VOCABULARY["no"]])
    return torch.stack(rows)


def _tokenizer():
    tokenizer = Tokenizer(models.WordPiece(VOCABULARY, unk_token="[UNK]"))
    tokenizer.add_special_tokens(_WORDS[:4])
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    return tokenizer


def _save_module(folder, name, settings):
    paths = {"Transformer": "", name: f"1_{name}"}
    modules = [{"path": p, "type": f"sentence_transformers.models.{n}"} for n, p in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / paths[name]).mkdir()
    (folder / paths[name] / "config.json").write_text(json.dumps(settings))
