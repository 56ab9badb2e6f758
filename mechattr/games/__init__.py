"""Masks in, values out: players, removal rules and the estimators that games share."""
