"""Models, ops, KV caches and the loader. Knows nothing of gRPC."""
