"""KV transfers between network namespaces."""
