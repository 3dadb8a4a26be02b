"""Rows from files, Hugging Face datasets, reasoning-gym tasks and Python lists."""
