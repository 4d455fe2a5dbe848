"""`follow`: keeps a model at a run's weights, with no seat in the run."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import Any, Self

import msgspec
import torch

from averaging import arguments
from averaging.errors import AveragingError, NoGroupError, SchemaMismatchError
from averaging.limits import LEAST_LENT_BYTES, LEAST_STATE_LIMIT, MAX_CURVES, STATE_ALLOWANCE
from averaging.protocol.round.shares import BYTES_A_MEGABIT
from averaging.protocol.run.positions import Position
from averaging.protocol.wire.report_messages import Reading
from averaging.replica import names
from averaging.replica.loose import Loose
from averaging.replica.model import MASK, ModelView, plain_parts
from averaging.roles.entrance import own_node, with_launchers_options
from averaging.roles.member import SessionOptions
from averaging.roles.observer import Observer
from averaging.tensors.devices import copy_all
from averaging.timeouts import FOLLOW_SECONDS, WAITING_REPORT_SECONDS
from averaging.transfer.download import Downloader, NoStateError
from averaging.transfer.state import LooseState
from averaging.transfer.weights import Weights
from averaging.watching import backup
from averaging.watching.summary import leading_position
from averaging.watching.watcher import pause_after, summary_of
from peers import Node, loop
from peers.addresses import Addresses
from peers.admission import access
from peers.node import running_host
from peers.roles import Role
from peers.text import printable
from peers.timeouts import STOP_SECONDS
from peers.transport.cap import Cap

logger = logging.getLogger(__name__)

REST = 3  # times as long as a download took, so that the trainers' uplinks serve us a quarter of the time at most
KEEPERS_OF_READINGS = 3


def follow(
    model: torch.nn.Module,
    *,
    run: str,
    initial_peers: Addresses = None,
    node: Node | None = None,
    access_key: access.AccessKey = None,
    every: float = 0.0,
    timeout: float | None = None,
    max_state_bytes: int | None = None,
    name: str | None = None,
    max_mbit: float | None = None,
    open: bool = False,
    client_mode: bool = False,
) -> "Follower":
    """Keep `model` at the run's common weights. Iterate over the result to get the step after each update.

    It takes no seat, and no round waits for it. A loop that is slower than the run skips to the newest weights. The
    loop ends with the last weights of a run whose trainers finish or are stopped, once those have left.

    :param every: the least seconds between two updates, each of which is a download.
    :param timeout: the most seconds to wait for an update. By default it waits without limit.
    The other arguments are as for `attach`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if node is not None and initial_peers:
        raise ValueError("Pass initial_peers or node, not both. A node has already joined its swarm.")
    most = None if max_state_bytes is None else arguments.count(max_state_bytes, "max_state_bytes")
    options = SessionOptions(
        access_key, max_state_bytes=most, client_mode=client_mode, name=name or "", max_mbit=max_mbit, is_open=open
    )
    pace = arguments.amount(every, "every"), arguments.seconds(timeout, "timeout")
    return Follower(model, arguments.run_name(run, "run"), initial_peers, node, with_launchers_options(options), *pace)


class Follower:
    """What `follow` returns. The model changes only while the loop asks for its next step."""

    def __init__(
        self,
        model: torch.nn.Module,
        run: str,
        initial_peers: Addresses,
        node: Node | None,
        options: SessionOptions,
        every: float,
        timeout: float | None,
    ) -> None:
        self._view = ModelView(model, (), lambda tensor: tensor)
        self._run = run
        self._every = every
        self._timeout = math.inf if timeout is None else timeout
        self._nbytes = sum(each.nbytes for each in self._tensors().values())
        self._max_bytes = options.max_state_bytes or max(LEAST_STATE_LIMIT, STATE_ALLOWANCE * self._nbytes)
        self._loaded: tuple[int, Position] | None = None
        self._rests_until = 0.0
        self._is_at_rest = self._has_ended = self._is_closed = False
        key = access.key_for(run, options.access_key)
        cap = Cap(options.max_mbit * BYTES_A_MEGABIT) if options.max_mbit else None
        with contextlib.ExitStack() as cleanup:
            self._node = node or cleanup.enter_context(own_node(initial_peers, options, is_visitor=True))
            opening = Observer.opened(running_host(self._node), run, key, punches=not options.client_mode, cap=cap)
            observer = self._observer = loop.run(opening)
            cleanup.callback(lambda: loop.run(observer.switchboard.close(), STOP_SECONDS))
            self._downloader = Downloader(observer.roster)
            observer.switchboard.services.append(self._downloader)
            self._check_admission()
            self._cleanup = cleanup.pop_all()

    def __iter__(self) -> Iterator[int]:
        return self

    def __next__(self) -> int:
        began, has_said = time.monotonic(), False
        while not self._is_closed:
            self._check_admission()
            position, pause = loop.run(self._look())
            problem = self._observer.obstacle or "no peer or keeper has newer weights"
            if position and self._is_news(position) and (self._is_at_rest or time.monotonic() >= self._rests_until):
                try:
                    if (step := self._update()) is not None:
                        return step
                except NoStateError as error:
                    problem = printable(error, 2000)
            elif self._has_ended:
                break
            waited = time.monotonic() - max(began, self._rests_until)
            if waited > self._timeout:
                raise NoGroupError(f"No update of the run {self._run} came in {self._timeout:g} s: {problem}.")
            if waited > WAITING_REPORT_SECONDS and not (has_said or (self._loaded and position == self._loaded[1])):
                has_said = True
                logger.warning("The follower waits for the weights of the run %s: %s.", self._run, problem)
            time.sleep(pause)
        raise StopIteration

    def record(self, **metrics: Any) -> None:
        """Add a point at the model's step to each of these curves on the dashboard. NaN and infinity are left out."""
        if self._loaded is None:
            raise AveragingError("record() describes the weights of the last update, and there has been none yet.")
        values = {arguments.peer_name(name, "A metric's name"): each for name, each in arguments.metric_pairs(metrics)}
        if len(values) > MAX_CURVES:
            raise ValueError(f"There are {len(values)} metrics, and the limit is {MAX_CURVES}")
        step, position = self._loaded
        finite = {name: each for name, each in values.items() if abs(each) <= 1e300}
        loop.run(self._post(Reading(step, finite, position.lineage, position.generation)))

    def shutdown(self) -> None:
        """Stop following. A second call does nothing."""
        self._is_closed = True
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _check_admission(self) -> None:
        running_host(self._node)  # which raises once the daemon has died
        if reason := self._observer.roster.exclusion or self._observer.roster.refusal():
            raise AveragingError(f"This follower cannot see the run: {reason}.")

    async def _look(self) -> tuple[Position | None, float]:
        """Return where the run is, if anyone there has its state, and the seconds until the next look."""
        exits = self._observer.take_exits()
        reports = await self._observer.poll()
        run = summary_of(self._run, self._observer, reports, exits)
        # A flush in the middle of a run looks like its end, until the trainers leave.
        states = {peer.state for peer in run.peers} - {None}
        self._is_at_rest = states <= {"finished", "stopped"} and (
            run.state in ("finished", "stopped") or self._is_at_rest
        )
        self._has_ended = self._is_at_rest and not states
        present = [each for peer, each in reports.items() if each and peer not in self._observer.exits]
        position = leading_position(each for each in present if each.run and each.run.activity != "joining")
        return position, FOLLOW_SECONDS * pause_after([run])

    def _is_news(self, position: Position) -> bool:
        if not (position.rounds or position.is_trained):
            return False
        own = self._loaded[1] if self._loaded else None
        return own is None or position.is_after(own) or not position.descends_from(own)

    def _update(self) -> int | None:
        """Return the step, unless a donor gave nothing new."""
        began = time.monotonic()
        request = backup.request_for_weights(self._max_bytes, is_witnessed=True)
        request.is_light, request.is_large = True, self._nbytes >= LEAST_LENT_BYTES
        request.own_tensors = self._tensors().values
        try:
            weights = backup.weights_in(loop.run(self._downloader.fetch(request)), self._run, 0)
        finally:
            self._rests_until = time.monotonic() + REST * (time.monotonic() - began)
        if not self._is_news(weights.position):
            return None
        self._install(weights)
        self._loaded = weights.step, weights.position
        self._rests_until = max(self._rests_until, began + self._every)
        return weights.step

    def _tensors(self) -> dict[str, torch.Tensor]:
        self._view.refresh()
        named = self._view.parameters | self._view.buffers()
        return {part: each for name, tensor in named.items() for part, each in plain_parts(name, tensor)}

    @torch.no_grad()
    def _install(self, weights: Weights) -> None:
        unwrapped, view = names.unwrapper(weights.tensors), self._view
        theirs = {
            unwrapped(name): each for name, each in weights.tensors.items() if not name.startswith("extra tensor ")
        }
        numbered = {f"parameter {place}": name for place, name in enumerate(view.parameters)}
        theirs = {numbered.get(name, name): each for name, each in theirs.items()}  # from a run that knows no model
        own = self._tensors() | view.masks_for(theirs)
        for name in sorted(theirs.keys() | view.parameters.keys()):
            there, here = (tuple(each[name].shape) if name in each else "missing" for each in (theirs, own))
            if there != here:
                raise SchemaMismatchError(
                    f"This model is not the run's: {printable(name)} is {here} here, and {there} there."
                )
        if any(name.endswith(MASK) for name in theirs) or view.pruning_masks():
            view.prune_like(theirs)
            own = self._tensors()
        copy_all([own[name] for name in theirs], (each.to(own[name].dtype) for name, each in theirs.items()))
        if "loose" in weights.schedule:
            Loose(view.model, (), view.unwrapped).install(msgspec.convert(weights.schedule["loose"], LooseState))

    async def _post(self, reading: Reading) -> None:
        """Observers have no link to each other, so the server holds it for the dashboard, or else some trainers."""
        observer = self._observer
        linked = [
            peer for peer in [*observer.helpers, *observer.roster.peers(Role.MEMBER)] if peer in observer.roster.links
        ]
        for peer in linked[:KEEPERS_OF_READINGS]:
            observer.send(peer, reading)
