"""Evaluating a model outside a run."""
