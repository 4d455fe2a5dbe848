"""`peermean keygen`: a new access key."""

from pathlib import Path

import click

from averaging.cli.common import say, write_secret


@click.command(short_help="Make an access key for a private run.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write it to this new file.")
@click.option("--organiser", "--organizer", is_flag=True, help="Make a key that signs invitations and orders.")
def keygen(output: Path | None, organiser: bool) -> None:
    """Make an access key. Only peers that hold it can take part in a run, download its state or read its status.

    \b
    Examples:
      peermean keygen -o run.key
      peermean keygen --organiser -o organiser.key
      export PEERMEAN_ACCESS_KEY=$(peermean keygen)
    """
    from peers.admission import access
    from peers.admission.invitations import Organiser

    key = Organiser.generate() if organiser else access.generate()
    if output is None:
        return click.echo(key)
    write_secret(output, key)
    if organiser:
        say(f"Wrote {output}. Keep it on your own machines, and give each volunteer a file from `peermean invite`.")
    else:
        say(f"Wrote {output}. Give each trainer a copy, and set {access.KEY_FILE_VARIABLE} to its path.")
