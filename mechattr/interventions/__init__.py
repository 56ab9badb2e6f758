"""Ready-made edits: ablation, patching, steering, routing and gradient rules."""
