"""The prefill node of a model that embeds or scores. It keeps no KV."""
