"""The blocks that every family's decoder is built from. `Architecture` has their switches."""
