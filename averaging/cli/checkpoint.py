"""`peermean checkpoint`: saves a run's weights, with no model code."""

import concurrent.futures
import os
from pathlib import Path

import click

from averaging.cli.common import (
    Finite,
    Stop,
    join_option,
    key_option,
    lost_contact,
    mistakes_explained,
    say,
    swarm_of,
    visitor,
)
from averaging.timeouts import POLL_SECONDS


@click.command(short_help="Save a run's current weights as safetensors.")
@join_option(required=True)
@click.option("--run", metavar="NAME", help="The run to save.")
@click.option(
    "--from", "source", type=click.Path(path_type=Path), help="Read a keeper's file or folder, and join no swarm."
)
@click.option(
    "--step", type=click.IntRange(0), metavar="N", help="With --from, the newest copy at or before this step."
)
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The file to write."
)
@key_option
@click.option("--every", type=Finite(0, min_open=True), metavar="SECONDS", help="Save again, until Ctrl-C.")
@click.option(
    "--max-gigabytes",
    type=Finite(0, 128, min_open=True),
    default=16,
    show_default=True,
    metavar="SIZE",
    help="Refuse a state that is larger, the optimizer's included.",
)
def checkpoint(
    join: tuple[str, ...],
    run: str | None,
    source: Path | None,
    step: int | None,
    output: Path,
    key_file: Path | None,
    every: float | None,
    max_gigabytes: float,
) -> None:
    """Save the weights that the run's last round has left on all its peers.

    A checkpoint that is already there stays beside the new one, and any other file is refused. With --every, the file
    is never replaced by an earlier step, and the last two before it stay. To keep the optimizer's state too, use
    `peermean node --keep`.

    \b
    Examples:
      peermean checkpoint --join ADDRESS --run my-run -o model.safetensors
      peermean checkpoint --join ADDRESS --run my-run -o model.safetensors --every 600
      peermean checkpoint --from backups --step 41000 -o model.safetensors
    """
    if source is None and (run is None or step is not None):
        raise click.UsageError("Missing option '--run'." if run is None else "--step goes with --from.")
    if source and every:
        raise click.UsageError("--every follows a live run, so it does not go with --from.")
    stop = Stop()
    output = Path(os.path.expanduser(output))
    if not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
        raise click.ClickException(f"Cannot write {output}: {output.parent} is not a folder that you can write to.")

    from averaging import arguments
    from averaging.roles.observer import Observer
    from averaging.transfer.download import Downloader, NoStateError
    from averaging.transfer.weights import Weights
    from averaging.watching import backup
    from peers import loop
    from peers.admission import access
    from peers.node import running_host
    from peers.text import printable

    def write(found: Weights) -> str:
        """Return why it was not saved, or an empty string."""
        try:
            if every and (refusal := backup.save_if_newer(found, output)):
                return refusal
            if not every and (aside := backup.save(found, output)):
                say(f"The checkpoint that was there is now {aside}")
        except (OSError, ValueError) as error:
            return printable(error, 2000)
        say(f"Saved {len(found.tensors)} tensors at step {found.step} to {output}")
        return ""

    def save_once(run: str) -> str:
        """Return why nothing was saved, or an empty string."""
        download = loop.submit(backup.fetch(observer, downloader, run, int(max_gigabytes * (1 << 30))))
        while not concurrent.futures.wait([download], POLL_SECONDS).done:
            if stop and download.cancel():
                return "it was interrupted"
        try:
            return write(download.result())
        except NoStateError as error:
            return f"{printable(error, 2000)}. {lost_contact(node)}".rstrip(". ")
        except OSError as error:
            return printable(error, 2000)

    with mistakes_explained():
        run = None if run is None else arguments.run_name(run, "--run")
        backup.kept_in(output)
    if source:
        try:
            problem = write(backup.from_keeper(source.expanduser(), run, step))
        except (OSError, ValueError) as error:
            problem = f"{source} cannot be used, because {printable(getattr(error, 'strerror', None) or error, 2000)}"
        if problem:
            raise click.ClickException(f"Nothing was saved: {problem}.")
        return
    assert run is not None
    with mistakes_explained(), visitor(swarm_of(join, key_file)) as node:
        observer = loop.run(Observer.opened(running_host(node), run, access.key_for(run, key_file)))
        observer.switchboard.services.append(downloader := Downloader(observer.roster))
        problem = save_once(run)
        if problem and not every:
            raise click.ClickException(f"Nothing was saved: {problem}.")
        said = ""
        while every and not stop:
            if problem and problem != said:
                say(f"Nothing was saved, and the file is as it was: {problem}.")
            stop.sleep(every)
            running_host(node)  # which raises once the daemon has died
            said, problem = problem, "" if stop else save_once(run)
