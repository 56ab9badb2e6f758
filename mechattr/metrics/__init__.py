"""Metrics: `(model, attribution) -> Score`, or `(model, method, example) -> Score`."""
