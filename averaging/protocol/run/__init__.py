"""A run's history: positions, catching up, flushing, orders and credit."""
