"""KV on disk, which outlives the process. docs/kv-store.md describes the files."""
