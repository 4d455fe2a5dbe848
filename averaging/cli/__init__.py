"""The `peermean` command. A subcommand imports torch only once it runs."""

import click

from averaging.cli.demo import demo
from averaging.cli.node import node


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="peermean")
def main() -> None:
    """Train one PyTorch model together over the internet."""


main.add_command(demo)
main.add_command(node)
