"""Builds the loop's parts for each kind of training. Atropos and vLLM are parts of GRPO."""
