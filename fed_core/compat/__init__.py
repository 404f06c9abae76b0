"""The private names of TFF, TensorFlow and Keras that fedlean uses, and its patches of them.

Each has a canary in tests/fed_core/compat, which fails when a new release changes it.
"""
