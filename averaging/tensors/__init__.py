"""Tensors on their way through a round: their schema, flat copies, layout, reduction and merge."""
