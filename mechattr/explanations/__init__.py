"""One call from a prompt to an explanation, its scores, and how far to trust it."""
