"""Fine-tuning a pretrained model from Hugging Face's hub or from a folder. KerasHub builds it."""
