"""From files and tasks to prompts, and from responses to packs."""
