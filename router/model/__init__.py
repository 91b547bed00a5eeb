"""What a router knows of its model: the tokenizer, the chat template and the tool-call dialect."""
