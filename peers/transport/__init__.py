"""How bytes get from one node to another: the `Network`, its two forms, and the links over it."""
