"""What runs a recorded program: the reference, the CPU kernels, a GPU, or several ranks."""
