"""Scoring responses."""

from jgrpo.rewards.verifiers import verify

__all__ = ["verify"]
