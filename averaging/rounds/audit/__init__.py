"""Checks that a round's reducers have told the truth."""
