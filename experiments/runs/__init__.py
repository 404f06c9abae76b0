"""From settings to a trained model and a finished run folder."""
