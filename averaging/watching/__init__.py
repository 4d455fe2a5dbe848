"""Looks at a swarm from outside. No round waits for anything in here."""
