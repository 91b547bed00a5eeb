"""How close answers are to a reference, or to the facts in a document."""
