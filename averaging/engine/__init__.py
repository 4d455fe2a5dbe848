"""Rounds and state transfer on real links, behind one `Session`."""
