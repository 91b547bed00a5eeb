"""Times the KV store on disk."""
