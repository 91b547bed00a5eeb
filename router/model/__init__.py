"""Between text and token ids: the tokenizer, the chat template and stop strings."""
