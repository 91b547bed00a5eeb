"""Pictures in prompts, as routers and prefill nodes both know them. Nothing here loads torch."""
