"""Runs the round protocol on real links, and moves and averages the tensors."""
