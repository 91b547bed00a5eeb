"""What a router knows of a model that transcribes."""
