"""The two KV caches. Both are a tensor of [unit, layer, head, 2, position, dim]."""
