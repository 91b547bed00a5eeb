"""The ops in plain PyTorch, which every other back end is tested against."""
