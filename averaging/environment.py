"""The variables through which `peermean launch` and `join` speak to their trainers."""

import os

PEERS_VARIABLE = "PEERMEAN_INITIAL_PEERS"
RANK_VARIABLE = "PEERMEAN_RANK"
LOCAL_PEERS_VARIABLE = "PEERMEAN_LOCAL_PEERS"
RESTARTS_VARIABLE = "PEERMEAN_RESTARTS"
NAME_VARIABLE = "PEERMEAN_NAME"
MAX_MBIT_VARIABLE = "PEERMEAN_MAX_MBIT"
LINE_VARIABLE = "PEERMEAN_LINE_FILE"  # where a trainer keeps one line about itself
CLIENT_MODE_VARIABLE = "PEERMEAN_CLIENT_MODE"
RECIPE_VARIABLE = "PEERMEAN_RECIPE"  # its number
HANDOVER_VARIABLE = "PEERMEAN_HANDOVER_FILE"  # where a trainer leaves its state for the next recipe
STEPPED_SUFFIX = ".stepped"  # of a file beside that one, which it makes at its first step


def wants_client_mode() -> bool:
    return os.environ.get(CLIENT_MODE_VARIABLE, "").strip().lower() not in ("", "0", "false", "no", "off")
