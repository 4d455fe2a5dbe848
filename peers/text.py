"""Text from other machines, made safe for a log or a terminal."""


def printable(text: object, limit: int = 500) -> str:
    """Return `text` on one line, with control characters escaped and at most `limit` characters kept."""
    whole = str(text)
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in whole[:limit])
    return shown if len(whole) <= limit else f"{shown}..."
