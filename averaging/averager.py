"""An earlier home of `DecentralizedAverager`, from which programs may still import it."""

from averaging.compat.decentralized import DecentralizedAverager

__all__ = ["DecentralizedAverager"]
