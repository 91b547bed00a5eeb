"""From settings to a model that is checked and ready to run."""
