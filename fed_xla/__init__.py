"""The XLA worker: a process with a current JAX, which trains many clients at once in lanes.

That JAX cannot share an environment with TensorFlow 2.14. So this package imports nothing else of
fedlean's, and the host's side of it (`process`, `channel` and `records`) needs only NumPy.
"""
