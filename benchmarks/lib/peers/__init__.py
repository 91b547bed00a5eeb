"""Scripts that run in a peer's own Python environment. See benchmarks.lib.contenders."""
