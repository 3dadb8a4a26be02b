"""Packing responses into fixed-shape micro-batches, feeding the mesh, and summing over them."""
