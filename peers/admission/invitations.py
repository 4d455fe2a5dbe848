"""An organiser's key, and what it signs with Ed25519: invitations and links to one run, and decrees."""

import base64
import contextlib
import datetime
import hashlib
import math
import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Self

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Meta, Struct
from msgspec.structs import replace

from peers import clock
from peers.limits import MAX_DECREE_CONTENT, MAX_LINKS, MAX_PERSON_NAME
from peers.text import printable

ORGANISER_PREFIX = "pmo1_"  # the formats' versions
INVITATION_PREFIX = "pmi1_"
LINK_PREFIX = "pmj1_"
CHECK_BYTES = 4  # that end an invitation, to tell a damaged copy
UNLESS_CITED = b"all"  # the content of a revocation

Key = Annotated[bytes, Meta(min_length=32, max_length=32)]
Signature = Annotated[bytes, Meta(max_length=64)]
Nanoseconds = Annotated[int, Meta(ge=0, lt=1 << 62)]


class Certificate(Struct, frozen=True, array_like=True, tag="peermean certificate"):
    """Whoever has the private key of `holder` may take one seat in the run. A link's lets them ask for one."""

    run: Key  # a hash of its name
    name: Annotated[str, Meta(max_length=MAX_PERSON_NAME)]  # empty for the organiser's own machines
    holder: Key
    issued: Nanoseconds
    expires: float
    signature: Signature = b""
    seats: Annotated[int, Meta(ge=0, le=MAX_LINKS)] = 0  # that a link gives out

    @property
    def title(self) -> str:
        name = printable(self.name)
        return f"the link {name}" if self.seats else f"the invitation of {name}"

    def expiry(self) -> str:
        """Return when it expired, in words, or an empty string if it has not."""
        if self.expires >= clock.now():
            return ""
        when = datetime.datetime.fromtimestamp(self.expires, datetime.UTC)
        return f"{self.title} expired on {when:%Y-%m-%d at %H:%M} UTC"


class Decree(Struct, frozen=True, array_like=True, tag="peermean decree"):
    """The organiser's word on a subject. A higher serial replaces it, so an old one cannot be replayed."""

    run: Key
    subject: Annotated[str, Meta(max_length=4 * MAX_PERSON_NAME)]
    serial: Nanoseconds
    content: Annotated[bytes, Meta(max_length=MAX_DECREE_CONTENT)] = b""
    signature: Signature = b""


class Invitation(Struct, frozen=True, array_like=True):
    run: str
    addresses: tuple[str, ...]
    organiser: Key
    certificate: Certificate
    private_key: Key
    secret: Key  # that all the run's members share

    @classmethod
    def at_start_of(cls, digits: str) -> Self | None:
        """Return the invitation that these digits of base 32 begin with, if it is whole. Its checksum marks its end."""
        data = base64.b32decode(digits + "a" * (-len(digits) % 8), casefold=True)
        for end in range(len(data)):
            if data[end : end + CHECK_BYTES] == _check(data[:end]):
                with contextlib.suppress(msgspec.DecodeError):
                    return msgspec.msgpack.decode(data[:end], type=cls)
        return None

    @property
    def text(self) -> str:
        packed = msgspec.msgpack.encode(self)
        prefix = LINK_PREFIX if self.certificate.seats else INVITATION_PREFIX
        return prefix + base64.b32encode(packed + _check(packed)).decode().rstrip("=").lower()

    @property
    def fingerprint(self) -> str:
        """A short name for the organiser's public key, which people can compare."""
        return hashlib.sha256(self.organiser).digest()[:10].hex("-", 2)

    @property
    def folder_name(self) -> str:
        """For what is stored of this organiser's run."""
        return hashlib.sha256(self.organiser + self.certificate.run).hexdigest()[:16]

    def sign(self, statement: bytes) -> bytes:
        return Ed25519PrivateKey.from_private_bytes(self.private_key).sign(statement)

    def vouches_for(self, signed: Certificate | Decree) -> bool:
        """Return whether our organiser has signed it, and for our run."""
        is_ours = signed.run == self.certificate.run
        return is_ours and is_signed(self.organiser, signed.signature, _statement(signed))


class Organiser:
    def __init__(self, text: str) -> None:
        self._seed = bytes.fromhex(text.removeprefix(ORGANISER_PREFIX))
        self._key = Ed25519PrivateKey.from_private_bytes(self._derived("signing"))

    @staticmethod
    def generate() -> str:
        return ORGANISER_PREFIX + secrets.token_hex(32)

    def invite(
        self,
        run: str,
        name: str = "",
        addresses: Sequence[str] = (),
        seconds: float = math.inf,
        revocation: Decree | None = None,
        seats: int = 0,
    ) -> Invitation:
        """`revocation` is the latest of that name, which the invitation must cite to be valid."""
        private_key = secrets.token_bytes(32)
        issued = revocation.serial + 1 if revocation else time.time_ns()
        terms = Certificate(_hash_of(run), name, public_key_of(private_key), issued, time.time() + seconds, seats=seats)
        own_key = self._key.public_key().public_bytes_raw()
        return Invitation(run, tuple(addresses), own_key, self.certify(terms), private_key, self._derived(f"run/{run}"))

    def certify(self, terms: Certificate) -> Certificate:
        return replace(terms, signature=self._key.sign(_statement(terms)))

    def decree(self, run: str, subject: str, content: bytes = b"", after: int = 0) -> Decree:
        """`after` is a serial that it must replace, whatever this machine's clock says."""
        decree = Decree(_hash_of(run), subject, max(time.time_ns(), after + 1), content)
        return replace(decree, signature=self._key.sign(_statement(decree)))

    def _derived(self, purpose: str) -> bytes:
        code = hmac.HMAC(self._seed, hashes.SHA256())
        code.update(purpose.encode())
        return code.finalize()


def revocation_of(name: str) -> str:
    """Return the subject of the decree that ends every invitation which has been issued to this name before it."""
    return f"revoked/{name.casefold()}"


def is_revoked(certificate: Certificate, revocation: Decree) -> bool:
    """No clock can say which came first, so a later invitation cites the revocation. A bare one goes by the time."""
    if revocation.content == UNLESS_CITED:
        return certificate.issued != revocation.serial + 1
    return certificate.issued <= revocation.serial


def public_key_of(private_key: bytes) -> bytes:
    return Ed25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw()


def is_signed(public_key: bytes, signature: bytes, statement: bytes) -> bool:
    with contextlib.suppress(InvalidSignature, ValueError):
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, statement)
        return True
    return False


def _statement(signed: Certificate | Decree) -> bytes:
    fields = msgspec.to_builtins(replace(signed, signature=b""), builtin_types=[bytes])
    is_personal = isinstance(signed, Certificate) and not signed.seats  # its stored form ends with the signature
    return msgspec.msgpack.encode(fields[:-1] if is_personal else fields)


def _hash_of(run: str) -> bytes:
    return hashlib.sha256(run.encode()).digest()


def _check(packed: bytes) -> bytes:
    return hashlib.sha256(packed).digest()[:CHECK_BYTES]
