"""Who may have a link, among those that hold the run's secret, and what to make of being turned away."""

import contextlib
import math
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from peers import clock
from peers.admission.barred import Barred
from peers.admission.decrees import Decrees
from peers.admission.invitations import (
    Certificate,
    Decree,
    Invitation,
    Nanoseconds,
    Signature,
    is_signed,
)
from peers.errors import LinkError
from peers.limits import MAX_APPLICANTS, MAX_LINKS
from peers.roles import Role
from peers.text import printable
from peers.timeouts import DUPLICATE_SECONDS, REJECTION_SECONDS

IN_USE = "its invitation is in use by another peer, and one invitation gives one seat"
UNSIGNED = "it has no invitation that the organiser has signed for this run"


class Badge(msgspec.Struct, frozen=True, array_like=True):
    """A certificate, tied to one peer id by its holder's signature."""

    certificate: Certificate
    since: Nanoseconds  # of two peers with one invitation, the earlier keeps the seat
    signature: Signature


class Rejection(msgspec.Struct, frozen=True, array_like=True):
    """A refusal that another try will not change."""

    reason: Annotated[str, msgspec.Meta(max_length=500)]
    decree: Decree | None = None  # that proves it


class Gatekeeper:
    """Every method runs on the event loop."""

    def __init__(
        self, me: str, role: Role, invitation: Invitation | None, folders: Sequence[Path] = (), run: str = ""
    ) -> None:
        self.invitation = invitation
        self.decrees = Decrees(invitation, folders) if invitation else None
        self.badge: Badge | None = None
        self._me = me
        self._badges: dict[str, Badge] = {}  # of the linked peers, and our own
        self._seated: set[str] = set()  # of those, all but observers
        self._barred = Barred(run)
        self._rejections: dict[str | bytes, tuple[float, str]] = {}
        self._outnumbered_since = math.inf
        if invitation:
            since = int(clock.now() * 1e9)
            self.badge = Badge(invitation.certificate, since, invitation.sign(_statement(me, since)))
            self.on_linked(me, self.badge, role)

    def is_organisers(self, peer: str) -> bool:
        return peer in self._badges and not self._badges[peer].certificate.name

    def certificate_of(self, peer: str) -> Certificate | None:
        return self._badges[peer].certificate if peer in self._badges else None

    def is_applicant(self, peer: str) -> bool:
        """Return whether it has shown only a link."""
        return peer in self._badges and self._badges[peer].certificate.seats > 0

    # Others

    def judge(self, peer: str, badge: Badge | None, role: Role) -> Rejection | None:
        if self.invitation and not (badge and is_genuine(self.invitation, peer, badge)):
            return Rejection(UNSIGNED)
        badge = badge if self.invitation else None
        if badge and badge.certificate.seats and role is not Role.OBSERVER:
            return Rejection("it has only a link, and has not taken a seat with `peermean join`")
        holder = self._seats().get(badge.certificate.holder) if badge and role is not Role.OBSERVER else None
        if badge and holder and holder < _claim(peer, badge):
            return Rejection(IN_USE)
        return self._objection(peer, badge)

    def on_linked(self, peer: str, badge: Badge | None, role: Role) -> None:
        self._rejections.pop(self._voice_of(peer, badge), None)
        if badge and self.invitation:
            self._badges[peer] = badge
            if role is not Role.OBSERVER:
                self._seated.add(peer)

    def on_unlinked(self, peer: str) -> None:
        self._badges.pop(peer, None)
        self._seated.discard(peer)

    def bar(self, peer: str, reason: str) -> None:
        """Its invitation is barred too, since a new peer id costs nothing."""
        self._barred.add(self._voice_of(peer, self._badges.get(peer)), reason)

    def is_barred(self, peer: str) -> bool:
        return self._objection(peer, self._badges.get(peer)) is not None

    def evictions(self, linked: Collection[str]) -> dict[str, str]:
        """Return the peers that may no longer have their link, and why."""
        if not (self.invitation or self._barred):
            return {}
        seats = self._seats()
        twins = [peer for peer in self._seated if seats[self._badges[peer].certificate.holder][1] != peer]
        objections = {peer: self._objection(peer, self._badges.get(peer)) for peer in linked}
        reasons = {peer: each.reason for peer, each in objections.items() if each}
        crowd = dict.fromkeys([*filter(self.is_applicant, linked)][:-MAX_APPLICANTS], "too many others have come since")
        return crowd | {peer: IN_USE for peer in twins if peer in linked} | reasons

    # This peer

    def on_rejected(self, peer: str, badge: Badge | None, role: Role, rejection: Rejection) -> None:
        """Without a decree, it counts only from a member in good standing, and once for each invitation."""
        if rejection.decree and self.decrees:
            with contextlib.suppress(LinkError):
                self.decrees.learn([rejection.decree])
        if role is Role.OBSERVER or self.is_organisers(self._me) or self.judge(peer, badge, Role.OBSERVER):
            return
        if len(self._rejections) < MAX_LINKS:
            self._rejections[self._voice_of(peer, badge)] = time.monotonic(), printable(rejection.reason)

    def is_outnumbered(self, company: int) -> bool:
        """Return whether more peers turn this one away than keep it `company`."""
        now = time.monotonic()
        self._rejections = {peer: each for peer, each in self._rejections.items() if now - each[0] < REJECTION_SECONDS}
        self._outnumbered_since = min(now, self._outnumbered_since) if len(self._rejections) > company else math.inf
        return self._outnumbered_since <= now

    def exclusion(self, company: int) -> str:
        """Return why this peer is out of the run, or an empty string. Its own last life may still hold its seat."""
        if objection := self._objection_to(self.badge):
            return objection.reason
        if self.is_outnumbered(company) and time.monotonic() - self._outnumbered_since > DUPLICATE_SECONDS:
            return max(self._rejections.values())[1]
        return ""

    def _objection(self, peer: str, badge: Badge | None) -> Rejection | None:
        if reason := self._barred.reason_for(self._voice_of(peer, badge)):
            return Rejection(reason)
        return self._objection_to(badge)

    def _objection_to(self, badge: Badge | None) -> Rejection | None:
        if not (badge and self.decrees):
            return None
        reason = self.decrees.objection_to(badge.certificate)
        return Rejection(reason, self.decrees.revocation_of(badge.certificate)) if reason else None

    def _voice_of(self, peer: str, badge: Badge | None) -> str | bytes:
        return badge.certificate.holder if badge and self.invitation else peer

    def _seats(self) -> dict[bytes, tuple[float, str]]:
        """Return the best claim to each invitation."""
        claims = [(_claim(peer, self._badges[peer]), self._badges[peer].certificate.holder) for peer in self._seated]
        return {holder: claim for claim, holder in sorted(claims, reverse=True)}


def is_genuine(invitation: Invitation, peer: str, badge: Badge) -> bool:
    is_held = is_signed(badge.certificate.holder, badge.signature, _statement(peer, badge.since))
    return is_held and invitation.vouches_for(badge.certificate)


def _claim(peer: str, badge: Badge) -> tuple[float, str]:
    return badge.since, peer


def _statement(peer: str, since: int) -> bytes:
    return msgspec.msgpack.encode(["peermean badge", peer, since])
