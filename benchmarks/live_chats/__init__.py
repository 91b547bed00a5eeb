"""Live chats while a long prompt arrives."""
