"""The parts of an attached peer that its rounds, its downloads and its donations all work with."""

from typing import NamedTuple

from averaging.roles.member import Session
from averaging.training.common import Common
from averaging.training.historian import Historian
from averaging.training.safepoints import Safepoints
from averaging.training.worker import Worker


class Parts(NamedTuple):
    session: Session
    historian: Historian
    worker: Worker
    safepoints: Safepoints
    common: Common
