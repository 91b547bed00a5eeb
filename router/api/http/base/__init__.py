"""What the APIs share: the fields of a body, the fields refused, and the shape of a reply."""
