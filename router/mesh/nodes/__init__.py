"""The nodes that a router knows, and the load on each."""
