"""Running variants of a configuration over several seeds: `python -m jgrpo.compare`."""
