"""What `python -m jgrpo.check` does. Its models are random, so it needs no files or network."""
