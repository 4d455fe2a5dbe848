"""Shares a dataset between the peers of a run."""
