"""The decode node: paged KV and continuous batching."""
