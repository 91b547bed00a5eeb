"""What runs on the event loop: the Generate call, and the fetch of its KV."""
