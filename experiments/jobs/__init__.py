"""Trains the runs of a comparison side by side, in processes of this machine or on Ray."""
