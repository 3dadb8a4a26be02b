"""Mixtures of experts: which experts a token goes to, and computing only those."""
