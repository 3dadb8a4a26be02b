"""The update, the loop around it, and what a run writes."""
