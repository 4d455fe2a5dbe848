"""The form of a signed entry in the DHT, and a store that lets nobody else overwrite one."""

import struct
from typing import Annotated, Any

import msgspec

from peers.limits import MAX_PUBLIC_KEY, MAX_RECORD_BYTES
from peers.transport.hivemind_parts import DHTID, DHTLocalStorage, MSGPackSerializer, RecordValidatorBase
from peers.transport.identity import Identity, signer

SIGNED = "peermean-signed:"  # starts the subkey of a signed entry, and the peer id follows


class _Signed(msgspec.Struct, array_like=True):
    public_key: Annotated[bytes, msgspec.Meta(max_length=MAX_PUBLIC_KEY)]
    signature: Annotated[bytes, msgspec.Meta(max_length=MAX_PUBLIC_KEY)]
    value: Annotated[bytes, msgspec.Meta(max_length=MAX_RECORD_BYTES)]


def signed(identity: Identity, key: str, value: bytes, expiration: float) -> bytes:
    signature = identity.sign(_statement(DHTID.generate(source=key), expiration, value))
    return msgspec.msgpack.encode(_Signed(identity.public_key, signature, value))


def verified(key: str, subkey: str, value: bytes, expiration: float) -> bytes | None:
    """Return the entry's content if the peer that `subkey` names has signed it."""
    return _verified(DHTID.generate(source=key), subkey, value, expiration)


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
