"""Running a model: batches of (example, variant) rows, and the shortcuts that they take."""
