"""The decoder, and its way from and to Hugging Face folders."""
