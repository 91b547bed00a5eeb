"""How any request comes in and its reply goes out, whatever its API."""
