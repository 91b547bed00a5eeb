"""Decides who holds pages and what runs next. It holds no tensors."""
