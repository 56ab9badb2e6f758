"""Interactions among the players of a game, from its Fourier spectrum."""
