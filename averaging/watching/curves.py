"""A run's loss and throughput, with a point for each round, and ever fewer as the run grows long."""

import msgspec

MAX_POINTS = 1000


class Point(msgspec.Struct, array_like=True):
    time: float
    loss: float | None
    samples_per_second: float | None
    step: int = 0


class Curve(msgspec.Struct):
    """Its first and its latest point are always kept, and those between are evenly spaced in rounds."""

    points: list[Point] = []
    stride: int = 1  # rounds between two points
    skipped: int = 0  # since the last point that stays

    def add(self, point: Point) -> None:
        if self.skipped:
            self.points.pop()
        self.skipped = (self.skipped + 1) % self.stride if self.points else 0
        self.points.append(point)
        if len(self.points) > MAX_POINTS and not self.skipped:
            self.points = [*self.points[:-1:2], point]
            self.stride *= 2

    def cut_at(self, step: int) -> None:
        """The run has gone back to an earlier copy, so what came after that is no longer its history."""
        self.points = [point for point in self.points if point.step < step]
        self.skipped = 0
