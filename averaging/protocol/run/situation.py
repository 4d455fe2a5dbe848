"""What a peer knows of its run. `History` writes it, and catching up and flushing decide by it."""

from dataclasses import dataclass, field

from averaging.protocol.run.progress import Progress, Rules
from averaging.protocol.run.statuses import Statuses


@dataclass
class Situation:
    rules: Rules
    progress: Progress
    now: float
    others: Statuses = field(default_factory=Statuses)
    is_flushing: bool = False
    has_been_seated: bool = False  # with others
