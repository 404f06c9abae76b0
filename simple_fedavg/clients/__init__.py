"""A client's local training, and the algorithms that change it."""
