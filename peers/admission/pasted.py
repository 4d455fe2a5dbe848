"""Finds a key or an invitation in the text that a person has pasted or saved."""

import codecs
import re
import unicodedata

from peers.admission.invitations import Invitation

KEY_DIGITS = 64

_WRAP = r"[ \t=\\]*[\r\n][\s>|]*"  # a line break, with what mail and shells put around it
_PREFIX = re.compile(rf"p(?:{_WRAP})?m(?:{_WRAP})?([koij])(?:{_WRAP})?1(?:{_WRAP})?\\?_")  # Markdown escapes the last
_KEY = re.compile(rf"(?:[\s>|=\\]*[0-9a-f]){{{KEY_DIGITS}}}(?![0-9a-z])")
_WITHOUT_ITS_PREFIX = re.compile(r"(?<![0-9a-z])(?:pm[ko]1|.?[pmko1]{1,4}_)[0-9a-f]{64}(?![0-9a-z])|[a-z2-7]{256}")
_QUOTES = "'\"`\u2018\u2019\u201c\u201d"


def has_prefix(text: str) -> bool:
    return bool(_PREFIX.search(_plain(text)))


def secret_in(pasted: str | bytes, source: str) -> bytes:
    """Return the key or invitation in its clean form. Text that shows no sign of either is a passphrase.

    :raises ValueError: with `source` as its subject. It never quotes the text.
    """
    text = pasted if isinstance(pasted, str) else _decoded(pasted)
    plain = _plain(text)
    found = {_whole(match[1], plain[match.end() :]) for match in _PREFIX.finditer(plain)}
    if len(whole := found - {""}) > 1:
        raise ValueError(f"{source} holds {len(whole)} different keys or invitations. Leave only the one for this run.")
    if whole:
        return whole.pop().encode()
    if found or _WITHOUT_ITS_PREFIX.search(re.sub(_WRAP, "", plain)):
        raise ValueError(f"{source} is not a whole key: some characters are missing, extra or wrong. Copy it again.")
    if isinstance(pasted, bytes) and re.search("[\ud800-\udfff]", text):
        return pasted  # random bytes, of which none is white space
    passphrase = unicodedata.normalize("NFC", text).strip("\ufeff\x1a").strip().strip(_QUOTES).strip()
    if not passphrase:
        raise ValueError(f"{source} is empty. `peermean keygen` makes a key.")
    return passphrase.encode(errors="surrogateescape")


def _decoded(saved: bytes) -> str:
    if saved.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and len(saved) % 2 == 0:
        return saved.decode("utf-16", "surrogatepass")
    return saved.decode("utf-8", "surrogateescape")


def _plain(text: str) -> str:
    """Return it in lower case, without the characters that nobody can see."""
    folded = unicodedata.normalize("NFKC", text).lower()
    return "".join(each for each in folded if each != "\0" and unicodedata.category(each) != "Cf")


def _whole(kind: str, rest: str) -> str:
    """Return what follows a prefix of this kind, with that prefix, or an empty string if it is damaged."""
    if kind in "ij":
        invitation = Invitation.at_start_of(re.sub("[^a-z2-7]", "", rest))
        return invitation.text if invitation else ""
    key = _KEY.match(rest)
    # A key has no checksum, so a word on the next line must not stand in for a digit that is missing.
    if not key or (re.search(r"\s", key[0].strip()) and re.match(r"[^\w\r\n]*\w", rest[key.end() :])):
        return ""
    return f"pm{kind}1_{re.sub('[^0-9a-f]', '', key[0])}"
