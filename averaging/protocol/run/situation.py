"""What a peer knows of its run. `History` writes it, and catching up and flushing decide by it."""

from dataclasses import dataclass, field

from averaging.protocol.run.contact import Contact
from averaging.protocol.run.electorate import Electorate
from averaging.protocol.run.progress import Progress, Rules
from averaging.protocol.run.statuses import Statuses


@dataclass
class Situation:
    rules: Rules
    progress: Progress
    now: float
    contact: Contact
    others: Statuses = field(default_factory=Statuses)
    is_flushing: bool = False
    has_been_seated: bool = False  # with others

    @property
    def electorate(self) -> Electorate:
        """Who must agree to this peer's next round."""
        electorate = self.progress.electorate
        if electorate.voters is None:
            electorate = self.contact.founders(self.progress.position)
        return self.contact.remaining(electorate, self.others.unfit)
