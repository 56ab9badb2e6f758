"""Which passages of its documents an answer rests on."""
