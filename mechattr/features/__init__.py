"""Directions and dictionaries, whose coordinates are sites, and what switches one on."""
