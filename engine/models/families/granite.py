"""Granite 3, which is Llama with four multipliers, and Granite-MoE, whose experts are stacked."""

from dataclasses import replace

from engine.graph.program import Experts, Matrix
from engine.models.common import expert_counts
from engine.models.config import Mixture, ModelConfig
from engine.models.config_file import ConfigFile
from engine.models.families.llama import llama


def granite(file: ConfigFile) -> ModelConfig:
    return replace(
        llama(file),
        attention_scale=file.number("attention_multiplier", 1),
        embedding_scale=file.number("embedding_multiplier", 1),
        residual_scale=file.number("residual_multiplier", 1),
        logit_scale=1 / file.number("logits_scaling", 1),
    )


def granite_moe(file: ConfigFile) -> ModelConfig:
    file.expect("mlp_bias", False)
    c = granite(file)
    count, active = expert_counts(file, 8, 2)

    def stacked(name: str, outputs: int, inputs: int) -> Experts:
        return Experts(tuple(Matrix(((name, outputs),), inputs, index=i) for i in range(count)))

    def mixture(layer: int) -> Mixture:
        block = f"model.layers.{layer}.block_sparse_moe"
        gate_up = stacked(f"{block}.input_linear.weight", 2 * c.intermediate_size, c.hidden_size)
        down = stacked(f"{block}.output_linear.weight", c.hidden_size, c.intermediate_size)
        return Mixture(f"{block}.router.layer.weight", gate_up, down, active, normalize=True)

    return replace(c, mixtures=tuple(map(mixture, range(c.layers))))
