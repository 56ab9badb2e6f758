"""The only code that knows how the models, and the generations of TransformerLens, differ."""
