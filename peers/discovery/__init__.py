"""Where the peers of a run are, and whether this node can be reached."""
