"""hivemind's `Optimizer` and `GradScaler`, as a layer over `attach`."""
