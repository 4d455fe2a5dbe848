"""This peer's entries in the DHT, and those of the others."""

from dataclasses import dataclass

from peers import clock
from peers.timeouts import RECORD_SECONDS
from peers.transport.network import Network
from peers.transport.signed_entries import SIGNED, signed, verified


@dataclass(frozen=True)
class Record:
    value: bytes
    expiration: float
    is_signed: bool


class Records:
    """A peer whose key we do not hold, on a user's own `hivemind.DHT`, publishes unsigned entries."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._latest_expiration = 0.0

    async def publish(self, key: str, value: bytes) -> None:
        """Store `value` as this peer's entry under `key`."""
        subkey = str(self._network.peer_id)
        expiration = self._next_expiration()
        if identity := self._network.settings.identity:
            subkey, value = SIGNED + subkey, signed(identity, key, value, expiration)
        await self._network.store(key, subkey, value, expiration)

    async def mention(self, key: str, name: str, value: bytes = b"") -> None:
        """Add `name` to the names that `fetch` returns for `key`. It belongs to nobody."""
        await self._network.store(key, name, value, self._next_expiration())

    async def fetch(self, key: str) -> dict[str, Record]:
        """Return every peer's entry under `key`. A signed one hides an unsigned one in the same name."""
        genuine = {}
        unsigned = {}
        for subkey, (value, expiration) in (await self._network.get(key)).items():
            if not subkey.startswith(SIGNED):
                unsigned[subkey] = Record(value, expiration, False)
            elif (content := verified(key, subkey, value, expiration)) is not None:
                genuine[subkey.removeprefix(SIGNED)] = Record(content, expiration, True)
        return unsigned | genuine

    def _next_expiration(self) -> float:
        # The DHT keeps the later expiration, so ours must grow even when the clock jumps back.
        self._latest_expiration = max(clock.now() + RECORD_SECONDS, self._latest_expiration + 0.001)
        return self._latest_expiration
