"""A GRPO trainer for language models, in functional JAX."""
