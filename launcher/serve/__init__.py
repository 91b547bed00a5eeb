"""`kvrelay serve`: a whole mesh on one machine, with each role in a process of its own."""
