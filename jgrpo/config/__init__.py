"""Configuration. A Python config file starts from `preset(name)` and changes what it needs."""

from jgrpo.config.presets import preset

__all__ = ["preset"]
