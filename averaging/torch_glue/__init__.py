"""Hooks into torch's optimizers and scaler. This is what a new release of torch can break."""
