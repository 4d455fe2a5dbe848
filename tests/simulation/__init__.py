"""Faults by the thousand, in virtual time. `world` runs the round protocol alone, and `run` the whole product."""
