"""Keeps the peers of a run on one history: a round counts only among peers at the same point, and others catch up."""
