"""Verifiable instructions: IFEval's checks, and a reward that is built on them."""
