"""The `peermean` command. A subcommand imports torch only once it runs, and only if it handles tensors."""

import click

from averaging.cli.checkpoint import checkpoint
from averaging.cli.demo import demo
from averaging.cli.doctor import doctor
from averaging.cli.estimate import estimate
from averaging.cli.join import join
from averaging.cli.keygen import keygen
from averaging.cli.launch import launch
from averaging.cli.node import node
from averaging.cli.organising import control, invite, publish, revoke
from averaging.cli.status import status
from peers.transport.guest import spare_torch


@click.group(
    commands=[checkpoint, control, demo, doctor, estimate, invite, join, keygen, launch, node, publish, revoke, status],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="peermean")
def main() -> None:
    """Train one PyTorch model together over the internet.

    \b
    Examples:
      peermean demo
      peermean join LINK
      peermean launch --peers 4 train.py
      peermean node --dashboard 8080
      peermean status --join ADDRESS
    """
    spare_torch()
