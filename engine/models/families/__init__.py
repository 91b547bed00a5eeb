"""One file for each family of models. A maker with several has a folder."""
