"""A functional Llama-family transformer."""
