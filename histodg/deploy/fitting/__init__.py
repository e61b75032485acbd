"""Making a model for use."""
