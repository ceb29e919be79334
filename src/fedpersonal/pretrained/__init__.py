"""Pretrained Hugging Face models: finding their files, and running them as encoders."""
