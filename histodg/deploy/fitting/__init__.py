"""Makes a model for use."""
