"""A run's page in the DHT: the addresses of its peers that accept connections."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from peers import clock
from peers.admission.access import WRONG_KEY, RunKey, key_mismatch
from peers.discovery.hints import AddressList, PeerName
from peers.discovery.records import Record, Records
from peers.limits import CROWDED_PAGE, MAX_HINTS, MAX_RUN_NAME, MAX_RUNS
from peers.timeouts import RECENT_SECONDS, RECORD_SECONDS

logger = logging.getLogger(__name__)

RUNS = "peermean-runs"

_OPEN = b"o"
_ENCRYPTED = b"s"


@dataclass(frozen=True)
class Listing:
    peer: str
    record: Record
    addresses: tuple[str, ...] = ()
    obstacle: str = ""  # why it is not in the same run as we are

    @property
    def is_recent(self) -> bool:
        return self.record.expiration - RECORD_SECONDS > clock.now() - RECENT_SECONDS


class Directory:
    """With a key, the page has a secret name, so outsiders cannot list the run's peers.

    The public page then has an entry for each under an alias, which tells a peer with the wrong key why it is alone.

    :param is_known: this peer has started the swarm or is a server in it, so everyone knows its id already.
    """

    def __init__(self, records: Records, me: str, run: str, key: RunKey | None, *, is_known: bool = False) -> None:
        self.has_entry = False
        self._listings: list[Listing] = []  # of the last look-up
        self._records = records
        self._me = me
        self._run = run
        self._key = key
        self._is_known = is_known
        self._public_page = f"peermean/{run}"
        self._page = f"peermean/{key.alias(self._public_page)}" if key else self._public_page

    async def publish(self, addresses: tuple[str, ...]) -> None:
        self.has_entry = bool(addresses)
        with _tolerated("publish to"):
            await self._records.publish(self._page, self._entry(self._me, addresses, addresses))
            if self._key and self._is_known:
                await self._records.publish(self._public_page, self._entry(self._me, addresses, addresses))
            elif self._key:
                alias = self._key.alias(self._me)
                await self._records.mention(self._public_page, alias, self._entry(alias, (), addresses))

    def _entry(self, name: str, shown: tuple[str, ...], addresses: tuple[str, ...]) -> bytes:
        packed = msgspec.msgpack.encode(shown)
        return _ENCRYPTED + self._key.encrypt(packed, name) if self._key and addresses else _OPEN + packed

    async def name_the_run(self) -> None:
        with _tolerated("publish to"):
            await self._records.mention(RUNS, self._run)

    async def look_up(self, *, with_strangers: bool = True) -> list[Listing]:
        """Return the entries, those of our own run and the newest first. Strangers have another key, or none."""
        found = {}
        for page in dict.fromkeys([self._public_page, self._page] if with_strangers else [self._page]):
            with _tolerated("read"):
                for peer, record in (await self._records.fetch(page)).items():
                    with contextlib.suppress(msgspec.DecodeError, ValueError):
                        found[peer] = self._read(msgspec.convert(peer, PeerName), record)
        ranked = sorted(found.values(), key=lambda each: (bool(each.obstacle), -each.record.expiration))
        self._listings = ranked[:MAX_HINTS]
        return self._listings

    def is_crowded(self, *, only_recent: bool) -> bool:
        ours = [each for each in self._listings if not each.obstacle]
        return sum(not only_recent or bool(each.addresses and each.is_recent) for each in ours) >= CROWDED_PAGE

    def _read(self, peer: str, record: Record) -> Listing:
        kind = record.value[:1]
        content = record.value[1:]
        if kind not in (_OPEN, _ENCRYPTED):
            raise ValueError(kind)
        if record.value == _OPEN + msgspec.msgpack.encode(()):  # it has left, or only dials out
            return Listing(peer, record)
        if (kind == _ENCRYPTED) != bool(self._key):
            return Listing(peer, record, obstacle=key_mismatch(we_have_one=bool(self._key)))
        packed = self._key.decrypt(content, peer) if self._key else content
        if packed is None:
            return Listing(peer, record, obstacle=WRONG_KEY)
        return Listing(peer, record, msgspec.msgpack.decode(packed, type=AddressList))


async def run_names(records: Records) -> list[str]:
    """Return the runs that somebody has named within the last hour, the latest first."""
    found = await records.fetch(RUNS)
    names = [name for name in found if 0 < len(name) <= MAX_RUN_NAME and name == name.strip()]
    return sorted(names, key=lambda name: -found[name].expiration)[:MAX_RUNS]


@contextlib.contextmanager
def _tolerated(action: str) -> Iterator[None]:
    """Links do not depend on the DHT, anyone can write there, and the next try may work."""
    try:
        yield
    except Exception as error:
        logger.debug("Could not %s the DHT: %r", action, error)
