"""Hugging Face models, to ours and back."""
