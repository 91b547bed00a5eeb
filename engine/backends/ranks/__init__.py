"""Tensor parallelism: a CPU node as several processes, each with a share of every layer."""
