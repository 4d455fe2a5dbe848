"""The links of one run, and the relays between peers that have none."""
