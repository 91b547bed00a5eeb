"""The nodes behind a router: which are there, which to use, and what to do when one fails."""
