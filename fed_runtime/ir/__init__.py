"""The graph of a computation, and its schedule. Nothing here traces or runs an op."""
