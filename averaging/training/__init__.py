"""`attach`: the part that carries out a run's history on a replica."""
