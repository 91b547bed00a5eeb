"""BERT, RoBERTa and XLM-R, which llama.cpp saves alike. It cuts off RoBERTa's unused positions."""

from kvrelay.internal.checkpoint.gguf.architecture import Architecture, Config, Settings
from kvrelay.internal.errors import SetupError


def _config(file: Settings, common: Config) -> Config:
    has_classifier = file.has_tensor("cls.weight")
    if has_classifier != file.has_tensor("cls.output.weight"):
        raise SetupError(
            f"{file.header.name} has only one of its classifier's two layers, since llama.cpp's "
            "converter drops BERT's pooler. Give the model in safetensors."
        )
    config = {
        "model_type": "bert",
        "layer_norm_eps": file.get("attention.layer_norm_epsilon"),
        "type_vocab_size": file.header.get("tokenizer.ggml.token_type_count", int),
    }
    if not has_classifier:
        return config
    labels = file.header.tensors["cls.output.weight"].shape[:-1] or [1]
    return config | {"architectures": ["BertForSequenceClassification"], "num_labels": labels[0]}


_LAYER = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
_MODULES = {
    "model.embeddings.word_embeddings": "token_embd",
    "model.embeddings.position_embeddings": "position_embd",
    "model.embeddings.token_type_embeddings": "token_types",
    "model.embeddings.LayerNorm": "token_embd_norm",
    "model.pooler.dense": "cls",
    "classifier": "cls.output",
} | {f"model.encoder.layer.{{}}.{ours}": f"blk.{{}}.{theirs}" for ours, theirs in _LAYER.items()}

BERT = Architecture(_config, _MODULES)
