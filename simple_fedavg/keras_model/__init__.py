"""From a Keras model to a training step without variables, and back."""
