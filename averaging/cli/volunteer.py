"""The life of `peermean join`: it visits the server, runs the recipe, and decides what comes after its end."""

import contextlib
import datetime
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from averaging.cli import consent
from averaging.cli.common import Stop, visitor
from averaging.cli.processes import Processes, ending
from averaging.cli.screen import Screen
from averaging.environment import HANDOVER_VARIABLE, PEERS_VARIABLE, RANK_VARIABLE, RECIPE_VARIABLE, RESTARTS_VARIABLE
from averaging.protocol.round.shares import BYTES_A_MEGABIT
from averaging.recipes import archive, releases
from averaging.recipes.archive import Recipe
from averaging.recipes.releases import Release
from averaging.roles import orders
from averaging.roles.caller import AwayError, Caller, RefusedError, calling
from averaging.timeouts import (
    INTERRUPT_SECONDS,
    LAST_COPY_SECONDS,
    LEAVE_SECONDS,
    LOOK_AGAIN_SECONDS,
    REFRESH_SECONDS,
    SILENT_SCRIPT_SECONDS,
    TRIAL_SECONDS,
    UPGRADE_SECONDS,
)
from averaging.volunteering.environments import Environment
from averaging.volunteering.faults import Faults
from averaging.volunteering.hours import Hours
from averaging.volunteering.workplace import Workplace
from averaging.watching.checks import Examination, Verdict
from peers import NodeError
from peers.admission import access
from peers.admission.decrees import Decrees
from peers.admission.invitations import Invitation, public_key_of, revocation_of
from peers.text import printable
from peers.transport.cap import Cap

FAULTS_TO_DOUBT_HANDOVER = 3


@dataclass(frozen=True)
class Choices:
    name: str | None
    has_agreed: bool
    hours: Hours
    max_mbit: float | None
    ranks: int | None
    variables: dict[str, str]
    arguments: tuple[str, ...]


class _End(NamedTuple):
    fault: str = ""
    is_finished: bool = False  # by itself, and well


class Volunteer:
    """`run` raises ValueError with why this machine cannot go on, or OSError."""

    def __init__(self, given: Invitation, place: Workplace, choices: Choices, screen: Screen, stop: Stop) -> None:
        self._given = given
        self._place = place
        self._choices = choices
        self._screen = screen
        self._stop = stop
        self._seat = place.seat(given)
        self._decrees = Decrees(given)
        self._faults = Faults()
        self._is_admitted = False
        self._starts = 0
        self._said = ""

    def run(self) -> None:
        """It ends at the latest when the invitation expires."""
        while not self._stop:
            self._check_seat()
            try:
                if self._is_admitted and not self._choices.hours.include(now := datetime.datetime.now()):
                    self._say_once(
                        f"Outside its hours, this machine rests until {self._choices.hours.next_start(now):%H:%M}."
                    )
                    self._stop.sleep(REFRESH_SECONDS)
                elif (fetched := self._fetch()) is None:
                    self._say_once("The organiser has published no recipe yet. This machine waits for one.")
                    self._stop.sleep(LOOK_AGAIN_SECONDS)
                elif self._stop:
                    return
                elif not self._is_admitted:
                    self._enter(*fetched)
                elif self._work(*fetched):
                    return
            except AwayError as error:
                if self._stop:
                    return
                if not (self._place.has_consent or self._said):
                    raise ValueError(f"This machine cannot join the run, because {error}.") from None
                self._pause(f"The run cannot be reached: {error}.")
            except RefusedError as error:
                raise ValueError(f"This machine cannot take part: {error}.") from None

    def _check_seat(self) -> None:
        """A trainer stores the decrees that it hears, so this needs no network."""
        if self._seat and not (self._seat.certificate.expiry() and self._can_renew):
            self._decrees.read(revocation_of(self._seat.certificate.name))
            if objection := self._decrees.objection_to(self._seat.certificate):
                raise ValueError(f"This machine cannot take part: {objection}.")

    @property
    def _can_renew(self) -> bool:
        return self._seat is not None and self._given.certificate.expires > self._seat.certificate.expires

    @contextlib.contextmanager
    def _visit(self, invitation: Invitation | None = None) -> Iterator[Caller]:
        has_seat = self._seat is not None and not self._seat.certificate.expiry()
        shown = invitation or (self._seat if has_seat else None) or self._given
        cap = Cap(self._choices.max_mbit * BYTES_A_MEGABIT) if self._choices.max_mbit else None
        key = access.RunKey(shown.text.encode(), shown.run)
        try:
            with (
                visitor(shown.addresses) as node,
                calling(node, shown.run, key, cap, lambda: bool(self._stop)) as caller,
            ):
                self._decrees.learn(list(caller.roster.decrees.values()))
                yield caller
        except NodeError as error:
            raise AwayError(str(error).rstrip(".")) from error

    def _fetch(self) -> tuple[Release, Recipe] | None:
        """Only the server can tell that a recipe is still the run's, so none runs without this visit."""
        with self._visit() as caller:
            if (release := caller.release) is None:
                return None
            if (packed := self._place.store.read(release.digest)) is None:
                packed = caller.fetch(release)
                self._place.store.keep_only([])
                self._place.store.add(packed)
            if self._is_admitted:
                caller.tell_of_try(release.number)
        return release, archive.unpack(packed)

    def _enter(self, release: Release, recipe: Recipe) -> None:
        with contextlib.suppress(OSError):  # its start will say why
            self._place.lay_out(recipe)
        consent.describe(self._given, release, recipe, self._place)
        if not self._place.has_consent:
            if not self._choices.has_agreed:
                consent.ask()
            self._place.note_consent(self._given)
        self._examine()
        if self._seat is None or self._can_renew:
            try:
                with self._visit(self._given) as caller:
                    key = self._place.private_key()
                    name = self._choices.name or f"volunteer-{public_key_of(key).hex()[:6]}"
                    self._seat = caller.take_seat(key, name)
            except RefusedError:
                if self._seat is None or self._seat.certificate.expiry():
                    raise
        self._place.keep_seat(self._seat)
        name = self._seat.certificate.name
        other = f", and not as {self._choices.name}" * (self._choices.name not in (None, name))
        self._say(f"This machine takes part as {name}{other}. Its invitation is {self._place.seat_file}")
        self._is_admitted = True

    def _examine(self) -> None:
        shown = self._seat if self._seat and not self._seat.certificate.expiry() else self._given
        for check in Examination(list(shown.addresses), shown.run, shown.text, 0, 0, punches=False).checks():
            if check.verdict is Verdict.FAIL:
                raise RefusedError(
                    f"the check of its {check.name} has failed: {check.finding}. {check.remedy}".rstrip(".")
                )
            if check.verdict is Verdict.WARN and check.name != "reachability":  # which is how homes are
                self._say(f"{check.name.capitalize()}: {check.finding}. {check.remedy}")

    def _work(self, release: Release, recipe: Recipe) -> bool:
        """Run the recipe once, and return whether the run is over."""
        self._place.stepped_file.unlink(missing_ok=True)
        end = self._train(release, recipe)
        self._check_seat()
        if end.is_finished and not (self._stop or self._newer_than(release)):
            end = self._checked_finish(release)
        if self._stop or self._newer_than(release) or not (end.fault or end.is_finished):
            self._faults.forget()
        elif end.is_finished:
            if self._place.seconds_trained is not None:
                self._place.handover_file.unlink(missing_ok=True)
            self._say(f"The run has ended. Thank you. What its script has written is in {self._place.work}")
            return True
        else:
            self._on_fault(release, end.fault)
        return False

    def _checked_finish(self, release: Release) -> _End:
        """A trainer that leaves for an upgrade ends alike, and so does a new script that swallows its error."""
        with contextlib.suppress(AwayError), self._visit() as caller:
            is_stopped = orders.order_in(caller.roster.decrees.get(orders.SUBJECT)).state == "stopped"
            if self._place.seconds_trained is None and not is_stopped and caller.tell_of_try(release.number):
                return _End("ended without taking a step")
        return _End(is_finished=True)

    def _on_fault(self, release: Release, fault: str) -> None:
        with self._visit() as caller:  # a fault while the server is away does not count
            is_on_trial = caller.tell_of_try(release.number, fault)
            caller.catch_up()
        if self._newer_than(release):
            self._say(f"Recipe {release.number} {fault}")
            return self._faults.forget()
        self._faults.on_fault(self._place.seconds_trained or 0.0)
        if self._faults.is_hopeless and not is_on_trial:
            count = self._faults.in_a_row
            raise ValueError(
                f"This machine gives up after {count} faults in a row. The recipe {fault}{_remedy_for(fault)}"
            )
        handover = self._place.handover_file
        if self._faults.in_a_row >= FAULTS_TO_DOUBT_HANDOVER and not is_on_trial and handover.exists():
            aside = handover.replace(handover.with_stem("handover-set-aside"))
            self._say(f"The state that an earlier recipe has left may be the cause, so it is moved to {aside}")
        self._pause(f"Recipe {release.number} {fault.rstrip('.')}.")

    def _train(self, release: Release, recipe: Recipe) -> _End:
        place, choices = self._place, self._choices
        assert self._seat is not None
        restored = f", which is recipe {release.restores} again" * bool(release.restores)
        self._say(f"Starting recipe {release.number}{restored}.")
        try:
            place.lay_out(recipe)
        except OSError as error:
            return _End(f"cannot be written to {error.filename2 or error.filename}: {error.strerror}")
        environment = Environment(place.environments, recipe)
        variables = {name: value for name, value in os.environ.items() if name != access.KEY_VARIABLE}
        variables |= {"VIRTUAL_ENV": str(environment.folder)}
        variables["PATH"] = os.pathsep.join([str(environment.python.parent), *os.get_exec_path()])
        if not environment.is_ready:
            if install := environment.create():
                end = self._watch(Processes(install, None, self._screen, place.work), variables, release)
                if not end.is_finished:
                    return _End(end.fault and f"cannot install its requirements. pip {end.fault}")
            environment.mark_ready()
        variables |= choices.variables | {
            access.KEY_FILE_VARIABLE: str(place.seat_file),
            PEERS_VARIABLE: ",".join(self._seat.addresses),
            RANK_VARIABLE: "0",
            RESTARTS_VARIABLE: str(self._starts),
            RECIPE_VARIABLE: str(release.number),
            HANDOVER_VARIABLE: str(place.handover_file),
        }
        self._starts += 1
        command = [str(environment.python), os.path.join(".", recipe.script), *choices.arguments]
        end = self._watch(Processes(command, choices.ranks, self._screen, place.work), variables, release)
        if end.is_finished and not self._screen.file_of(0).exists():
            return _End("ended without calling averaging.attach")
        return end

    def _watch(self, processes: Processes, variables: dict[str, str], release: Release) -> _End:
        processes.start(0, variables)
        is_over = self._test_for_an_end(release)
        failed: dict[int, int] = {}
        try:
            while processes.peers and not (self._stop or is_over()):
                failed = processes.poll()
            has_ended = not processes.peers
        finally:
            is_rest = not (self._stop or self._choices.hours.include(datetime.datetime.now()))
            processes.end(self._stop, signal.SIGINT, LEAVE_SECONDS if is_rest else INTERRUPT_SECONDS)
        if status := failed.get(0):
            return _End(ending(status) + f": {processes.last_error}" * (status > 0 and bool(processes.last_error)))
        return _End(is_finished=has_ended)

    def _test_for_an_end(self, release: Release) -> Callable[[], bool]:
        """Return a test for whether a process must be interrupted. A trainer leaves an old recipe by itself."""
        looked = visited = was_current = time.monotonic()

        def is_over() -> bool:
            nonlocal looked, visited, was_current
            if (now := time.monotonic()) < looked + REFRESH_SECONDS:
                return False
            looked, has_attached = now, self._screen.file_of(0).exists()
            if not has_attached and now > visited + SILENT_SCRIPT_SECONDS:
                with contextlib.suppress(AwayError), self._visit() as caller:
                    caller.tell_of_try(release.number)  # so that the server knows that this machine is still at it
                visited = time.monotonic()
            self._check_seat()
            if not self._newer_than(release):
                was_current = now
                if (self._place.seconds_trained or 0.0) > TRIAL_SECONDS:
                    self._place.handover_file.unlink(missing_ok=True)
            patience = UPGRADE_SECONDS + LAST_COPY_SECONDS if has_attached else 0.0
            return now > was_current + patience or not self._choices.hours.include(datetime.datetime.now())

        return is_over

    def _newer_than(self, release: Release) -> bool:
        self._decrees.read(releases.SUBJECT)
        return (latest := releases.release_in(self._decrees.latest)) is not None and latest.number > release.number

    def _pause(self, why: str) -> None:
        seconds = self._faults.next_pause()
        self._say(f"{why} Trying again in {seconds:.0f} s.")
        self._stop.sleep(seconds)

    def _say_once(self, text: str) -> None:
        if text != self._said:
            self._say(text)

    def _say(self, text: str) -> None:
        self._said = text
        self._screen.print(printable(text, 4000))


def _remedy_for(fault: str) -> str:
    is_memory = "out of memory" in fault.lower() or "MemoryError" in fault or fault == ending(-signal.SIGKILL)
    return " This machine probably has too little memory for the run." if is_memory else ""
