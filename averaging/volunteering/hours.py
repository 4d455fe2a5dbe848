"""The hours of the day in which a volunteer's machine trains."""

import datetime
import re
from dataclasses import dataclass
from typing import Self

_TIME = r"(\d{1,2})(?:[:.h]?(\d\d))?(?::(\d\d))?h?(?:([ap])\.?m\.?)?"
_SPAN = re.compile(rf"{_TIME}(?:[-\u2010-\u2015\u2212]|to){_TIME}")
_DAY = 86_400


@dataclass(frozen=True)
class Hours:
    spans: tuple[tuple[int, int], ...] = ((0, _DAY),)  # each with its start and its length, in seconds

    @classmethod
    def parse(cls, typed: str) -> Self:
        """Raises ValueError."""
        spans = []
        for part in re.split("[,;]", re.sub(r"\s", "", typed.lower()).strip(",;")):
            if not (found := _SPAN.fullmatch(part)):
                raise ValueError(f"{typed!r} is not like 22:00-07:00, or 12:00-13:00,22:00-07:00.")
            start, end = _seconds(*found.groups()[:4]), _seconds(*found.groups()[4:])
            if start == end:
                raise ValueError(f"{part} has no length. To train all day, leave the option out.")
            spans.append((start % _DAY, (end - start) % _DAY or _DAY))
        return cls(tuple(spans))

    def include(self, moment: datetime.datetime) -> bool:
        return any((_of_day(moment) - start) % _DAY < length for start, length in self.spans)

    def next_start(self, moment: datetime.datetime) -> datetime.datetime:
        return moment + datetime.timedelta(seconds=min((start - _of_day(moment)) % _DAY for start, _ in self.spans))


def _of_day(moment: datetime.datetime) -> int:
    return moment.hour * 3600 + moment.minute * 60 + moment.second


def _seconds(hour: str, minute: str | None, second: str | None, half: str | None) -> int:
    hours, minutes, seconds = int(hour), int(minute or 0), int(second or 0)
    is_time = max(minutes, seconds) < 60 and (not half or 1 <= hours <= 12)
    total = (hours % 12 + 12 * (half == "p") if half else hours) * 3600 + minutes * 60 + seconds
    if not is_time or total > _DAY:
        raise ValueError(f"{hour}:{minutes:02d}{half + 'm' if half else ''} is not a time of day.")
    return total
