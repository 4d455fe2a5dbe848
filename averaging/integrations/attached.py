"""What the callbacks of all frameworks do alike."""

import contextlib
from typing import Any

import torch.distributed as dist

from averaging.errors import AveragingError
from averaging.integrations.reshuffling import OwnOrder
from averaging.strategies import Strategy
from averaging.training.attachment import Attachment, trainer_of


class AttachingCallback:
    """:ivar averager: the `Attachment`, once training has started."""

    def __init__(self, *, run: str, strategy: Strategy, **options: Any) -> None:
        self.averager: Attachment | None = None
        self._strategy = strategy
        self._options = {"run": run, **options}
        self._cleanup = contextlib.ExitStack()
        self._order = OwnOrder(self._has_company)
        self._needs_flush = True
        self._flush_error: AveragingError | None = None

    def _has_company(self) -> bool:
        return self._options.get("min_peers", 1) > 1 or bool(self.averager and trainer_of(self.averager).has_company)

    def _ranks(self, world_size: int) -> dict[str, Any]:
        """Return what `attach` needs to make the framework's processes one peer."""
        group = self._options.get("process_group") or (dist.group.WORLD if world_size > 1 else None)
        if group:
            self._order.share_with(group)
        return {"process_group": group}

    def _flush(self) -> None:
        """It comes before the last checkpoint. That must be written even if this fails, so the error waits."""
        if self.averager and self._needs_flush:
            self._needs_flush = False
            try:
                self.averager.flush()
            except AveragingError as error:
                self._flush_error = error

    def _finish(self) -> None:
        with self._cleanup:
            self._flush()
        error, self._flush_error = self._flush_error, None
        if error:
            raise error
