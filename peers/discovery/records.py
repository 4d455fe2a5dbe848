"""Signed entries in the DHT, and a store that lets nobody else overwrite them."""

import struct
import time
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from peers.limits import MAX_PUBLIC_KEY, MAX_RECORD_BYTES
from peers.timeouts import RECORD_SECONDS
from peers.transport.identity import Identity, signer
from peers.transport.libp2p import DHTID, DHTLocalStorage, MSGPackSerializer, Overlay, RecordValidatorBase

# Records expire by wall clock. An hour outlasts any likely skew, and a record is only a hint anyway.
SIGNED = "peermean-signed:"  # starts the subkey of a signed entry, and the peer id follows


@dataclass(frozen=True)
class Record:
    value: bytes
    expiration: float
    is_signed: bool


class _Signed(msgspec.Struct, array_like=True):
    public_key: Annotated[bytes, msgspec.Meta(max_length=MAX_PUBLIC_KEY)]
    signature: Annotated[bytes, msgspec.Meta(max_length=MAX_PUBLIC_KEY)]
    value: Annotated[bytes, msgspec.Meta(max_length=MAX_RECORD_BYTES)]


class Records:
    """A peer whose key we do not hold, on a user's own `hivemind.DHT`, publishes unsigned entries."""

    def __init__(self, overlay: Overlay, identity: Identity | None) -> None:
        self._overlay = overlay
        self.identity = identity
        self._latest_expiration = 0.0

    async def publish(self, key: str, value: bytes) -> None:
        """Store `value` as this peer's entry under `key`."""
        subkey = str(self._overlay.peer_id)
        expiration = self._next_expiration()
        if self.identity:
            signature = self.identity.sign(_statement(DHTID.generate(source=key), expiration, value))
            subkey = SIGNED + subkey
            value = msgspec.msgpack.encode(_Signed(self.identity.public_key, signature, value))
        await self._overlay.store(key, subkey, value, expiration)

    async def mention(self, key: str, name: str) -> None:
        """Add `name` to the names that `fetch` returns for `key`. It belongs to nobody."""
        await self._overlay.store(key, name, b"", self._next_expiration())

    async def fetch(self, key: str) -> dict[str, Record]:
        """Return every peer's entry under `key`. A signed one hides an unsigned one in the same name."""
        signed = {}
        unsigned = {}
        key_id = DHTID.generate(source=key)
        for subkey, (value, expiration) in (await self._overlay.get(key)).items():
            if not subkey.startswith(SIGNED):
                unsigned[subkey] = Record(value, expiration, False)
            elif (content := _verified(key_id, subkey, value, expiration)) is not None:
                signed[subkey.removeprefix(SIGNED)] = Record(content, expiration, True)
        return unsigned | signed

    def _next_expiration(self) -> float:
        # The DHT keeps the later expiration, so ours must grow even when the clock jumps back.
        self._latest_expiration = max(time.time() + RECORD_SECONDS, self._latest_expiration + 0.001)
        return self._latest_expiration


def guard(protocol: Any) -> None:
    """Have a DHT node of ours protect signed entries. It treats all others as hivemind does."""
    stores: list[Any] = []
    stores += [_GuardedStore(stores, None), _GuardedStore(stores, protocol.cache.maxsize)]
    protocol.storage, protocol.cache = stores
    protocol.record_validator = _Readable()


class _GuardedStore(DHTLocalStorage):  # type: ignore[misc]
    def __init__(self, siblings: list[Any], maxsize: int | None) -> None:
        super().__init__(maxsize)
        self._siblings = siblings

    def store(self, key: Any, value: Any, expiration_time: float, subkey: object = None) -> bool:
        would_wipe = subkey is None and isinstance(value, bytes)
        if would_wipe and any(_holds_signed_entries(store.get(key)) for store in self._siblings):
            return False
        return bool(super().store(key, value, expiration_time, subkey))

    def store_subkey(self, key: Any, subkey: object, value: bytes, expiration_time: float) -> bool:
        if isinstance(subkey, str) and subkey.startswith(SIGNED):
            if _verified(key, subkey, _unpacked(value), expiration_time) is None:
                return False
            for store in self._siblings:
                if (held := store.get(key)) and isinstance(held.value, bytes):
                    del store[key]
        return bool(super().store_subkey(key, subkey, value, expiration_time))


class _Readable(RecordValidatorBase):  # type: ignore[misc]
    """hivemind fails a whole lookup if one entry does not decode, so such an entry reads as None."""

    def validate(self, record: Any) -> bool:
        return True

    def strip_value(self, record: Any) -> bytes:
        return bytes(MSGPackSerializer.dumps(_unpacked(record.value)))


def _holds_signed_entries(held: Any) -> bool:
    subkeys = [subkey for subkey, _ in held.value.items()] if held and not isinstance(held.value, bytes) else []
    return any(isinstance(subkey, str) and subkey.startswith(SIGNED) for subkey in subkeys)


def _unpacked(value: bytes) -> bytes | None:
    try:
        return msgspec.msgpack.decode(value, type=bytes)
    except (msgspec.DecodeError, TypeError):
        return None


def _verified(key_id: Any, subkey: str, value: bytes | None, expiration: float) -> bytes | None:
    try:
        entry = msgspec.msgpack.decode(value or b"", type=_Signed)
        author = signer(entry.public_key, entry.signature, _statement(key_id, expiration, entry.value))
    except (msgspec.DecodeError, struct.error):
        return None
    return entry.value if author == subkey.removeprefix(SIGNED) else None


def _statement(key_id: Any, expiration: float, value: bytes) -> bytes:
    return b"".join([b"peermean record", key_id.to_bytes(), struct.pack("!d", expiration), value])
