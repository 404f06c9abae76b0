"""The CPU back end: TensorFlow graphs that loop over clients."""
