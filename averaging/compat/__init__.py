"""hivemind's classes, as clients of the engine."""
