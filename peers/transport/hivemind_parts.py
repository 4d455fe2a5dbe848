"""The parts of hivemind that we use. No other module imports it."""

import sys
from collections.abc import Callable
from pathlib import Path

from peers.transport.guest import import_deferred, process_settings_kept

# Only hivemind's own averager uses SciPy's solver, which takes 33 MB and a third of a second to load.
with process_settings_kept(), import_deferred("scipy.optimize"):
    import hivemind
    from hivemind.dht import DHT as HivemindDHT
    from hivemind.dht import DHTID, DHTNode
    from hivemind.dht.storage import DHTLocalStorage
    from hivemind.dht.validation import RecordValidatorBase
    from hivemind.p2p import P2P, PeerID
    from hivemind.p2p.p2p_daemon_bindings.utils import read_pbmsg_safe, write_pbmsg
    from hivemind.proto import crypto_pb2, dht_pb2, p2pd_pb2
    from hivemind.utils import MSGPackSerializer
    from hivemind.utils.auth import AuthorizerBase
    from hivemind.utils.multiaddr import Multiaddr
    from hivemind.utils.performance_ema import PerformanceEMA

DAEMON_PROGRAM = Path(hivemind.__file__).parent / "hivemind_cli" / "p2pd"

__all__ = [
    "DAEMON_PROGRAM",
    "DHTID",
    "P2P",
    "AuthorizerBase",
    "DHTLocalStorage",
    "DHTNode",
    "HivemindDHT",
    "MSGPackSerializer",
    "Multiaddr",
    "PeerID",
    "PerformanceEMA",
    "RecordValidatorBase",
    "crypto_pb2",
    "dht_pb2",
    "p2pd_pb2",
    "read_pbmsg_safe",
    "write_pbmsg",
]


def set_dht_clock(now: Callable[[], float]) -> None:
    """Each of these modules has bound the name for itself."""
    for name in ("dht.node", "dht.protocol", "dht.routing", "utils.timed_storage"):
        vars(sys.modules[f"hivemind.{name}"])["get_dht_time"] = now
