"""Turns the tokens that nodes send into the text that clients see."""
