"""The rules that nodes schedule by, which routers also use to predict them."""
