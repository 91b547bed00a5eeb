"""GGUF files, presented as the config, tokenizer and tensor names of a Hugging Face checkpoint."""
