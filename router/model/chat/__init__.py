"""Renders a chat with the model's template, and fits it to what that template can take."""
