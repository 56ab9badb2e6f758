"""Edges between heads and MLPs: scored by hand or automatically, kept as a circuit, and tested."""
