"""Keep our dependencies from changing the user's process."""

import concurrent.futures
import contextlib
import importlib.util
import logging
import multiprocessing
import sys
import types
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def process_settings_kept() -> Iterator[None]:
    """Undo what the first `import hivemind` does to multiprocessing, torch, logging and warnings."""
    if "hivemind.dht" in sys.modules:
        yield
        return
    sharing = None if "hivemind" in sys.modules else importlib.import_module("torch.multiprocessing")
    start_method = multiprocessing.get_start_method(allow_none=True)
    sharing_strategy = sharing and sharing.get_sharing_strategy()
    warning_name = logging.getLevelName(logging.WARNING)
    logger = logging.getLogger("hivemind")
    handlers = list(logger.handlers)
    level = logger.level
    propagate = logger.propagate
    # The import makes locks, and under any other start method a lock starts a tracker process.
    multiprocessing.set_start_method("fork", force=True)
    try:
        with warnings.catch_warnings():
            yield
    finally:
        multiprocessing.set_start_method(start_method, force=True)
        if sharing:
            sharing.set_sharing_strategy(sharing_strategy)
        logging.addLevelName(logging.WARNING, warning_name)
        logger.handlers = handlers
        logger.propagate = propagate
        logger.setLevel(level)


def spare_torch() -> None:
    """Have hivemind load only its DHT, which needs no torch. That leaves it incomplete, so only a command may ask."""
    if "torch" in sys.modules or "hivemind" in sys.modules or not (spec := importlib.util.find_spec("hivemind")):
        return
    sys.modules["hivemind"] = importlib.util.module_from_spec(spec)  # without running its `__init__`
    for name, attribute in (("mpfuture", "MPFuture"), ("tensor_descr", "TensorDescriptor")):
        stand_in = sys.modules[f"hivemind.utils.{name}"] = types.ModuleType(name)
        setattr(stand_in, attribute, concurrent.futures.Future)  # the DHT names these only in annotations


@contextlib.contextmanager
def import_deferred(name: str) -> Iterator[None]:
    """Make `import name` do nothing in this block. Its package must load it on first use, as SciPy does."""
    placeholder = sys.modules.setdefault(name, empty := types.ModuleType(name))
    try:
        yield
    finally:
        if placeholder is empty:
            del sys.modules[name]
