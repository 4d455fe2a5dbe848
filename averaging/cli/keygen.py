"""`peermean keygen`: a new access key."""

import os
from pathlib import Path

import click

from averaging.cli.common import say


@click.command(short_help="Make an access key for a private run.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write it to this new file.")
def keygen(output: Path | None) -> None:
    """Make an access key. Only peers that hold it can take part in a run, download its state or read its status.

    \b
    Examples:
      peermean keygen -o run.key
      export PEERMEAN_ACCESS_KEY=$(peermean keygen)
    """
    from peers import access

    if output is None:
        click.echo(access.generate())
        return
    try:
        with open(os.path.expanduser(output), "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            print(access.generate(), file=file)
    except FileExistsError:
        raise click.ClickException(f"{output} exists, and a run may depend on it. Choose another name.") from None
    except OSError as error:
        raise click.ClickException(f"Cannot write {output}: {error.strerror}") from None
    say(f"Wrote {output}. Give each trainer a copy, and set {access.KEY_FILE_VARIABLE} to its path.")
