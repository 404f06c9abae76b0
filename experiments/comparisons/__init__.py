"""Comparisons: several variants of a run, each with several seeds."""
