"""The secret that admits a peer to a run. Only proofs of it ever leave the process."""

import os
import secrets
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import constant_time, hashes, hmac
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from peers.admission import pasted
from peers.admission.invitations import INVITATION_PREFIX, LINK_PREFIX, ORGANISER_PREFIX, Invitation, Organiser

KEY_VARIABLE = "PEERMEAN_ACCESS_KEY"
KEY_FILE_VARIABLE = "PEERMEAN_ACCESS_KEY_FILE"
PREFIX = "pmk1_"  # the format's version
MAX_KEY_FILE = 16 << 10
NONCE_BYTES = 12

AccessKey = str | bytes | os.PathLike[str] | None


WRONG_KEY = "it uses another access key than this peer"


def key_mismatch(*, we_have_one: bool) -> str:
    return (
        "it has no access key, and this peer has one"
        if we_have_one
        else "it needs an access key, and this peer has none"
    )


def generate() -> str:
    return PREFIX + secrets.token_hex(32)


def secret_from(given: AccessKey) -> bytes | None:
    """Return the secret that the argument or the environment holds or points to. Errors never quote it."""
    if given is None:
        file = os.environ.get(KEY_FILE_VARIABLE, "").strip()
        given = os.environ.get(KEY_VARIABLE, "").strip() or (Path(file) if file else None)
    if given is None:
        return None
    if isinstance(given, str) and _names_a_file(given):
        given = Path(given.strip())  # a file's name would make a weak key, and the mistake would not show
    if isinstance(given, os.PathLike):
        return pasted.secret_in(_read(Path(os.path.expanduser(given))), f"The key file {given}")
    if not isinstance(given, str | bytes):
        raise TypeError(f"access_key must be a string or the path of a key file, not {type(given).__name__}")
    return pasted.secret_in(given, "access_key")


class RunKey:
    """What a secret becomes within one run. scrypt makes guessing a weak one slow.

    :ivar invitation: in a run that has an organiser, whose own machines invite themselves.
    """

    def __init__(self, secret: bytes, run: str) -> None:
        organiser = organiser_in(secret)
        self.invitation = organiser.invite(run) if organiser else invitation_in(secret)
        if self.invitation and self.invitation.run != run:
            raise ValueError(f"This invitation is to the run {self.invitation.run!r}, and not to {run!r}.")
        secret = self.invitation.secret if self.invitation else secret
        derived = Scrypt(salt=f"peermean/{run}".encode(), length=64, n=1 << 14, r=8, p=1).derive(secret)
        self._for_proofs = derived[:32]
        self._cipher = ChaCha20Poly1305(derived[32:])

    def proof(self, prover: str, verifier: str, prover_nonce: bytes, verifier_nonce: bytes) -> bytes:
        code = hmac.HMAC(self._for_proofs, hashes.SHA256())
        code.update(msgspec.msgpack.encode([prover, verifier, prover_nonce, verifier_nonce]))
        return code.finalize()

    def is_proof(self, shown: bytes, prover: str, verifier: str, prover_nonce: bytes, verifier_nonce: bytes) -> bool:
        return constant_time.bytes_eq(shown, self.proof(prover, verifier, prover_nonce, verifier_nonce))

    def alias(self, name: str) -> str:
        """Return what stands for `name` where outsiders can read it. It has only letters that a peer id may have."""
        code = hmac.HMAC(self._for_proofs, hashes.SHA256())
        code.update(msgspec.msgpack.encode(["alias", name]))
        return code.finalize()[:12].hex().replace("0", "x")

    def encrypt(self, content: bytes, author: str) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, content, author.encode())

    def decrypt(self, encrypted: bytes, author: str) -> bytes | None:
        try:
            return self._cipher.decrypt(encrypted[:NONCE_BYTES], encrypted[NONCE_BYTES:], author.encode())
        except (InvalidTag, ValueError):
            return None


def key_for(run: str, given: AccessKey) -> RunKey | None:
    """Return the key of a peer that takes part, or that fetches the run's state."""
    secret = secret_from(given)
    refuse_a_link(secret)
    return None if secret is None else RunKey(secret, run)


def refuse_a_link(secret: bytes | None) -> None:
    if secret and secret.startswith(LINK_PREFIX.encode()):
        raise ValueError(
            "This is a link, which is not a seat in the run yet. `peermean join` takes one, and names the file of "
            "that machine's own invitation."
        )


def organiser_in(secret: bytes | None) -> Organiser | None:
    return Organiser(secret.decode()) if secret and secret.startswith(ORGANISER_PREFIX.encode()) else None


def invitation_in(secret: bytes | None) -> Invitation | None:
    if secret and secret.startswith((INVITATION_PREFIX.encode(), LINK_PREFIX.encode())):
        return Invitation.at_start_of(secret.decode().partition("_")[2])
    return None


def _names_a_file(text: str) -> bool:
    return os.path.isfile(text) or (text.strip().endswith((".key", ".invite", ".link")) and not pasted.has_prefix(text))


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_KEY_FILE + 1)
    except OSError as error:
        name = "that was named" if pasted.has_prefix(str(path)) else path
        raise ValueError(f"Cannot read the key file {name}: {error.strerror}. `peermean keygen` makes one.") from None
    if len(content) > MAX_KEY_FILE:
        raise ValueError(f"{path} is too large to be a key file. `peermean keygen` makes one.")
    return content
