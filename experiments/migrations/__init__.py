"""Opens what earlier releases stored: their run.json, and the models that Keras 2 saved."""
