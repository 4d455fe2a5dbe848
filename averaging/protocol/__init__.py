"""The rules of a round, as state machines with no I/O, clock or global randomness."""
