"""`DecentralizedAverager`, and what stands between the user's threads and the event loop."""

from averaging.averager.decentralized import DecentralizedAverager

__all__ = ["DecentralizedAverager"]
