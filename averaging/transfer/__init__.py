"""Hands a whole, verified state to a peer that joins late, or to a file."""
