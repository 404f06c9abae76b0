"""The XLA worker: a process with a current JAX, which trains many clients at once.

It vectorizes one client's training with `jax.vmap`. Each position along the mapped axis is called a
lane, and trains one client at a time. The host is the process that runs TensorFlow.

That JAX cannot share an environment with TensorFlow 2.14. So this package imports nothing else of
fedlean's, and the host's side of it (`process`, `channel` and `records`) needs only NumPy.
"""
