"""`peermean checkpoint`: saves a run's weights, with no model code."""

import concurrent.futures
import os
from pathlib import Path

import click

from averaging.cli.common import Stop, join_option, key_option, lost_contact, mistakes_explained, say, swarm_of, visitor
from averaging.timeouts import POLL_SECONDS


@click.command(short_help="Save a run's current weights as safetensors.")
@join_option(required=True)
@click.option("--run", required=True, metavar="NAME", help="The run to save.")
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The file to write."
)
@key_option
@click.option("--every", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="Save again, until Ctrl-C.")
@click.option(
    "--max-gigabytes",
    type=click.FloatRange(0, 128, min_open=True),
    default=16,
    show_default=True,
    metavar="SIZE",
    help="Refuse a state that is larger, the optimizer's included.",
)
def checkpoint(
    join: tuple[str, ...], run: str, output: Path, key_file: Path | None, every: float | None, max_gigabytes: float
) -> None:
    """Download the most advanced peer's weights, and replace the file with them in one step.

    With --every it outlasts the volunteers: the file is never replaced by an earlier step of the same run, and the
    copies before it stay beside it. To keep the optimizer's state too, use `peermean node --keep`.

    \b
    Examples:
      peermean checkpoint --join ADDRESS --run my-run -o model.safetensors
      peermean checkpoint --join ADDRESS --run my-run -o model.safetensors --every 600
    """
    stop = Stop()
    output = Path(os.path.expanduser(output))
    if not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
        raise click.ClickException(f"Cannot write {output}: {output.parent} is not a folder that you can write to.")

    from averaging import arguments
    from averaging.roles.observer import Observer
    from averaging.transfer.download import Downloader, NoStateError
    from averaging.watching import backup
    from peers import loop
    from peers.admission import access
    from peers.node import running_host
    from peers.text import printable

    def save_once() -> str:
        """Return why nothing was saved, or an empty string."""
        download = loop.submit(backup.fetch(observer, downloader, run, int(max_gigabytes * (1 << 30))))
        while not concurrent.futures.wait([download], POLL_SECONDS).done:
            if stop and download.cancel():
                return "it was interrupted"
        try:
            found = download.result()
            if not every:
                found.save(output)
            elif refusal := backup.save_beside_earlier(found, output):
                return refusal
        except NoStateError as error:
            return f"{printable(error, 2000)}. {lost_contact(node)}".rstrip(". ")
        except OSError as error:
            return printable(error, 2000)
        say(f"Saved {len(found.tensors)} tensors at step {found.step} to {output}")
        return ""

    with mistakes_explained(), visitor(swarm_of(join, key_file)) as node:
        run = arguments.run_name(run, "--run")
        observer = loop.run(Observer.opened(running_host(node), run, access.key_for(run, key_file)))
        observer.switchboard.services.append(downloader := Downloader(observer.roster))
        problem = save_once()
        if problem and not every:
            raise click.ClickException(f"Nothing was saved: {problem}.")
        said = ""
        while every and not stop:
            if problem and problem != said:
                say(f"Nothing was saved, and the file is as it was: {problem}.")
            stop.sleep(every)
            running_host(node)  # which raises once the daemon has died
            said, problem = problem, "" if stop else save_once()
