"""Small models with random weights, in each kind of file."""
