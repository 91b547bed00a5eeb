"""gpt-oss. llama.cpp has already parted each expert's gate from its up, and transposed them."""

from kvrelay.internal.checkpoint.gguf.architecture import Architecture, Config, Settings, in_layers
from kvrelay.internal.checkpoint.gguf.names import DECODER, layer_types


def _config(file: Settings, common: Config) -> Config:
    # The first files do not say that YaRN's ramp is not rounded to whole channels.
    scaling = common["rope_scaling"] and {"truncate": False} | common["rope_scaling"]
    return {
        "model_type": "gpt_oss",
        "attention_bias": file.has_tensor("blk.0.attn_q.bias"),
        "intermediate_size": file.size("expert_feed_forward_length"),
        "layer_types": layer_types(file, period=2),
        "sliding_window": file.count("attention.sliding_window"),
        "rope_scaling": scaling or {"rope_type": "default"},
    }


_MODULES = DECODER | in_layers(
    {
        "self_attn.sinks": "attn_sinks.weight",
        "post_attention_layernorm": "post_attention_norm",
        "mlp.router": "ffn_gate_inp",
    }
)

GPT_OSS = Architecture(_config, _MODULES)
