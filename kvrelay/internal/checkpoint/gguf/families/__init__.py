"""The architectures that take a file each, since llama.cpp spells much of them in its own way."""
