"""Values: sites, edits, examples and results. Nothing here runs a model."""
