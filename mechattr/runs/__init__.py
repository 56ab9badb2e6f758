"""Data set runs that resume, and their report."""
