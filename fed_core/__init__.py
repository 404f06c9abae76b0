"""The base that the other packages share. Importing it alone does not import TensorFlow."""
