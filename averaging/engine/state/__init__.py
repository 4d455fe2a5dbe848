"""Hands a whole, verified snapshot of one peer's state to a peer that joins late."""
