"""An attached peer's whole state, as it goes to a joiner or into a checkpoint."""

from typing import Any, Protocol

import msgspec

from averaging.collective.cards import Position
from averaging.collective.replica import Replica
from averaging.engine.state.image import State
from averaging.protocol.messages import Count
from averaging.training import optimizer_state


class StrategyState(Protocol):
    """The part of a strategy that a peer must have to be in step."""

    def settings(self) -> str:
        """Return the settings that all peers must share."""

    def export(self) -> dict[str, Any]: ...

    def validate(self, state: dict[str, Any]) -> None:
        """Raise ValueError unless `install` will succeed. The tensors may be on the meta device."""

    def install(self, state: dict[str, Any]) -> None: ...


class Header(msgspec.Struct):
    position: Position
    step: Count
    settings: str
    strategy: dict[str, Any]
    scheduler: dict[str, Any] | None


def export(replica: Replica, strategy: StrategyState, position: Position, steps: int) -> State:
    metadata, tensors = optimizer_state.export(replica)
    return {
        **metadata,
        "position": [position.samples, position.rounds, position.id.hex()],
        "step": steps,
        "full_names": replica.full_names(),
        "settings": strategy.settings(),
        "strategy": strategy.export(),
        "scheduler": replica.scheduler_state(),
    }, tensors


def validate(replica: Replica, strategy: StrategyState, state: State) -> Header:
    metadata = state[0]
    try:
        samples, rounds, digest = metadata["position"]
        header = msgspec.convert({**metadata, "position": [samples, rounds, bytes.fromhex(digest)]}, Header)
    except (KeyError, TypeError, ValueError, msgspec.ValidationError):
        raise ValueError("its state is not that of an attached optimizer") from None
    if header.settings != strategy.settings():
        raise ValueError(f"it runs {header.settings}, and this peer runs {strategy.settings()}")
    optimizer_state.validate(replica, state)
    strategy.validate(header.strategy)
    return header


def install(replica: Replica, strategy: StrategyState, state: State) -> Header:
    """Load the state whole, or raise ValueError and change nothing."""
    header = validate(replica, strategy, state)
    schedule_before = replica.scheduler_state()
    try:
        replica.load_scheduler(header.scheduler)
        optimizer_state.install(replica, state)
    except Exception as error:
        replica.load_scheduler(schedule_before)
        raise ValueError(str(error)) from error
    strategy.install(header.strategy)
    return header
