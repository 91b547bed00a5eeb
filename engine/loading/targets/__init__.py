"""The places that a model is loaded into: this process's CPUs, a GPU, or several ranks."""
