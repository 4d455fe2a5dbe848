"""`scripts/test` puts this on every process's path. Garbage collection is a third of the time to import torch."""

import gc

gc.set_threshold(200_000)
