"""A picture's first token beside transformers and llama.cpp, and live chats meanwhile."""
