"""From prompts to scored groups, and their way onto the mesh."""
