"""Hugging Face models, to ours and back: a file for each family."""
