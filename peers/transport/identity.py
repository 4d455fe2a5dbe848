"""The key behind a peer id, in libp2p's formats, and signatures made with it."""

import functools
import hashlib
import os
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, padding, rsa

from peers import files
from peers.errors import NodeError
from peers.transport.hivemind_parts import P2P, PeerID, crypto_pb2

LONGEST_INLINE_KEY = 42  # a longer public key is hashed to make the peer id


class Identity:
    def __init__(self, stored: bytes) -> None:
        self.stored = stored
        message = crypto_pb2.PrivateKey.FromString(stored)
        self._key: ed25519.Ed25519PrivateKey | rsa.RSAPrivateKey
        if message.key_type == crypto_pb2.Ed25519:
            self._key = ed25519.Ed25519PrivateKey.from_private_bytes(message.data[:32])
            public = self._key.public_key().public_bytes_raw()
        elif isinstance(key := serialization.load_der_private_key(message.data, None), rsa.RSAPrivateKey):
            self._key = key
            form = serialization.PublicFormat.SubjectPublicKeyInfo
            public = key.public_key().public_bytes(serialization.Encoding.DER, form)
        else:
            raise ValueError("The key is neither Ed25519 nor RSA")
        self.public_key: bytes = crypto_pb2.PublicKey(key_type=message.key_type, data=public).SerializeToString()

    @property
    def peer_id(self) -> PeerID:
        return _peer_id_of(self.public_key)

    @classmethod
    def temporary(cls) -> Self:
        key = ed25519.Ed25519PrivateKey.from_private_bytes(os.urandom(32))
        data = key.private_bytes_raw() + key.public_key().public_bytes_raw()
        return cls(crypto_pb2.PrivateKey(key_type=crypto_pb2.Ed25519, data=data).SerializeToString())

    @classmethod
    def kept_at(cls, path: Path) -> Self:
        """Read the key at `path`, or write a new one there. The format is libp2p's, so hivemind's files work."""
        try:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with files.replacing(path, mode=0o600) as draft:
                    P2P.generate_identity(str(draft))
            stored = path.read_bytes()
        except OSError as error:
            raise NodeError(f"Cannot use the identity file {path}: {error.strerror}") from error
        try:
            return cls(stored)
        except Exception as error:
            raise NodeError(
                f"{path} is not an identity file (a private key in libp2p's format). "
                "Give a path that does not exist yet, and a new identity is written there."
            ) from error

    def sign(self, statement: bytes) -> bytes:
        if isinstance(self._key, rsa.RSAPrivateKey):
            return self._key.sign(statement, padding.PKCS1v15(), hashes.SHA256())
        return self._key.sign(statement)


@functools.lru_cache(maxsize=1 << 13)  # every lookup brings the same records again
def signer(public_key: bytes, signature: bytes, statement: bytes) -> str | None:
    """Return the id of the peer that signed `statement`, or None if the signature is not good."""
    try:
        message = crypto_pb2.PublicKey.FromString(public_key)
        if message.key_type == crypto_pb2.Ed25519:
            ed25519.Ed25519PublicKey.from_public_bytes(message.data).verify(signature, statement)
        elif isinstance(key := serialization.load_der_public_key(message.data), rsa.RSAPublicKey):
            key.verify(signature, statement, padding.PKCS1v15(), hashes.SHA256())
        else:
            raise InvalidSignature
    except Exception:  # protobuf and cryptography raise several unrelated types
        return None
    return str(_peer_id_of(public_key))


def _peer_id_of(public_key: bytes) -> PeerID:
    if len(public_key) <= LONGEST_INLINE_KEY:
        return PeerID(bytes([0, len(public_key)]) + public_key)
    return PeerID(b"\x12\x20" + hashlib.sha256(public_key).digest())
