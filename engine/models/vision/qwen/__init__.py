"""The towers of the Qwen models, which see a picture whole, in about its own size."""
