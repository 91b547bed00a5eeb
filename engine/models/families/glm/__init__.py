"""The GLM models."""
