"""Hashes of what all members hold alike. A witness takes them from its tensors, and a joiner from a manifest."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import blake3
import msgspec
import torch

from averaging.background import compute
from averaging.protocol.run.positions import Position
from averaging.protocol.run.seals import Verdict, is_confirmed, verdict_on
from averaging.protocol.wire import encoding
from averaging.protocol.wire.state_messages import AskSeal, Seal, Testimony
from averaging.tensors import trees
from averaging.timeouts import DONOR_STALL_SECONDS
from averaging.transfer.image import Image, hash_of_tensor
from averaging.transfer.state import LoggedRound, Replay, State
from peers.mesh.roster import Roster
from peers.roles import Role
from peers.transport.identity import signer


def state_digests(state: State) -> list[bytes]:
    """A tensor may stand as its hash. The frozen part is judged apart, because it is alike on any hardware."""
    if state.sealed is None:
        return [b"", b""]
    names, tensors = state.optimizer.names, state.optimizer.tensors
    trained, frozen = ({names[i]: tensors[i] for i in part} for part in (state.sealed.trained, state.sealed.frozen))
    named = dict(enumerate(names))  # peers may list their parameters in other orders
    alike = {"strategy": state.strategy, "state": {named.get(k, k): each for k, each in state.optimizer.state.items()}}
    return [_digest([trained, {key: alike[key] for key in state.sealed.entries}]), _digest(frozen)]


def with_hashes(entries: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return them with a hash in place of each tensor, which leaves their digest as it is."""
    return {
        key: hash_of_tensor(each)
        if isinstance(each, torch.Tensor)
        else with_hashes(each)
        if isinstance(each, Mapping)
        else each
        for key, each in entries.items()
    }


def round_digest(logged: LoggedRound) -> bytes:
    terms = [logged.samples, logged.periods, logged.peers, logged.is_final, logged.codec]
    return _digest([msgspec.msgpack.encode(logged.progress.position), terms, logged.means])


def chain_of(round_digests: Sequence[bytes]) -> bytes:
    return blake3.blake3(b"".join(round_digests)).digest(16)


def sealed(roster: Roster, testimony: Testimony) -> Seal:
    identity = roster.identity
    signed = (identity.public_key, identity.sign(_statement(testimony))) if identity else (b"", b"")
    return Seal(testimony.question.download, testimony, *signed)


class Inquiry:
    """Asks the other members about what one donor offers. Every method runs on the event loop."""

    def __init__(self, roster: Roster, download: bytes) -> None:
        self._roster = roster
        self._download = download
        self._question: AskSeal | None = None
        self._awaited: set[str] = set()
        self._testimonies: list[Testimony] = []
        self._notaries: set[str] = set()
        self._is_vouched = False
        self._news = asyncio.Event()

    async def verdict(self, donor: str, image: Image, after: Position | None) -> Verdict:
        """Raises ValueError if the offer is malformed."""
        witnesses = set(self._roster.peers(Role.MEMBER)) - {donor}
        if not witnesses or self._roster.is_organisers(donor):
            return Verdict.BELIEVED
        question, offered = await compute(lambda: self._question_on(image, after))
        if question is None:
            return Verdict.BELIEVED
        self._question = question
        self._notaries = set(filter(self._roster.is_organisers, self._roster.peers(Role.ASSISTANT)))
        self._awaited = witnesses | self._notaries
        self._testimonies = []
        self._is_vouched = False
        for peer in self._awaited:
            self._roster.send(peer, [encoding.encode(question)])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DONOR_STALL_SECONDS):
                while self._awaited and not is_confirmed(offered, self._testimonies, len(witnesses)):
                    await self._news.wait()
                    self._news.clear()
        return verdict_on(offered, self._testimonies, is_vouched=self._is_vouched)

    def on_seal(self, peer: str, seal: Seal) -> None:
        if peer not in self._awaited or seal.testimony.question != self._question:
            return
        if peer in self._notaries:
            self._is_vouched |= bool(seal.testimony.knows_position) and peer in self._roster.links
        elif peer in self._roster.links or signer(seal.public_key, seal.signature, _statement(seal.testimony)) == peer:
            self._testimonies.append(seal.testimony)
        self.on_peer_down(peer)

    def on_peer_down(self, peer: str) -> None:
        self._awaited.discard(peer)
        self._news.set()

    def _question_on(self, image: Image, after: Position | None) -> tuple[AskSeal | None, list[bytes]]:
        try:
            if after:
                rounds = Replay.read(image.outline()).rounds
                question = (
                    AskSeal(self._download, after, False, len(rounds), rounds[-1].progress.position) if rounds else None
                )
                return question, [chain_of(list(map(round_digest, rounds)))]
            state = State.read(image.outline())
            question = AskSeal(self._download, state.progress.position, True, len(state.rounds), state.latest.position)
            return question, [*state_digests(state), chain_of(list(map(round_digest, state.rounds)))]
        except (AttributeError, LookupError, TypeError, RecursionError):
            raise ValueError("its state is malformed") from None


def _statement(testimony: Testimony) -> bytes:
    return msgspec.msgpack.encode(["peermean seal", testimony])


def _digest(value: object) -> bytes:
    return blake3.blake3(trees.pack(_canonical(value))).digest(16)


def _canonical(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return hash_of_tensor(value)
    if isinstance(value, Mapping):
        return [[key, _canonical(value[key])] for key in sorted(value, key=repr)]
    return [_canonical(each) for each in value] if isinstance(value, list | tuple) else value
