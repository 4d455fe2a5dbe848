"""Runs the protocol on real links, and streams the tensors."""
