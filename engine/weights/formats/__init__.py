"""The number formats that weights are held in."""
