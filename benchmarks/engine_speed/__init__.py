"""The speed and memory of kernels, of loading, and of one node."""
