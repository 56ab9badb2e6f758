"""Whether a model does here what it does in plain `transformers`."""
