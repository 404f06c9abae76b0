"""Fits the encoding of features and labels to the training rows."""
