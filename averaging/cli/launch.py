"""`peermean launch`: starts trainers on this machine, in the manner of torchrun."""

import contextlib
import itertools
import os
import sys
import tempfile
from pathlib import Path

import click

from averaging.cli.common import (
    PORT,
    Stop,
    addresses_in,
    client_mode_option,
    join_option,
    key_option,
    max_mbit_option,
    mistakes_explained,
    open_option,
    ranks_option,
    say,
    say_how_to_join,
    secret_of,
    trainers_variables,
    visitor,
)
from averaging.cli.processes import Processes
from averaging.cli.screen import Screen
from averaging.cli.supervisor import Supervisor
from averaging.environment import (
    NAME_VARIABLE,
    PEERS_VARIABLE,
    RANK_VARIABLE,
)


@click.command(
    short_help="Start several trainers on this machine.", context_settings={"allow_interspersed_args": False}
)
@click.option(
    "--peers", type=click.IntRange(1, 512), default=1, show_default=True, metavar="N", help="How many to start."
)
@ranks_option
@join_option(required=False)
@click.option(
    "--host", metavar="IP", help="Where a new swarm listens. The default, 127.0.0.1, admits only this machine."
)
@click.option("--port", type=PORT, metavar="PORT", default=0, help="The port of a new swarm. The default is any.")
@key_option
@open_option
@click.option("--name", metavar="NAME", help="What the run calls this machine's peers. An invitation has its own.")
@max_mbit_option
@client_mode_option
@click.option(
    "--restarts",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    metavar="N",
    help="How often each trainer is restarted after a crash.",
)
@click.option("--keep-going", is_flag=True, help="Let the others train on when one has failed for good.")
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def launch(
    peers: int,
    ranks: int | None,
    join: tuple[str, ...],
    host: str | None,
    port: int,
    key_file: Path | None,
    is_open: bool,
    name: str | None,
    max_mbit: float | None,
    client_mode: bool,
    restarts: int,
    keep_going: bool,
    module: bool,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Start a swarm or join one, and run SCRIPT in several processes. Ctrl-C stops them all.

    Each gets PEERMEAN_INITIAL_PEERS, which `attach` reads, PEERMEAN_RANK, PEERMEAN_LOCAL_PEERS and one GPU.

    \b
    Examples:
      peermean launch --peers 4 train.py --epochs 3
      peermean launch --key-file my.invite --max-mbit 20 train.py
      peermean launch --ranks 4 --join ADDRESS train.py
      peermean launch --peers 2 --join ADDRESS --restarts 5 train.py
    """
    if not module and not os.path.exists(script):
        raise click.ClickException(
            f"There is no file {script!r}. Options of launch go before it, and its own after it."
        )
    if join and (host or port):
        raise click.UsageError("--host and --port are for a new swarm, so they do not go with --join.")
    if not (join or host or port) and os.environ.get(PEERS_VARIABLE, "").strip():
        join = (os.environ[PEERS_VARIABLE],)
    stop = Stop.with_hangups()

    from averaging.arguments import peer_name
    from peers import Node, addresses, descriptors
    from peers.admission import access, made_keys

    descriptors.raise_limit()  # for the trainers, any of which may become a hub
    with mistakes_explained(), contextlib.ExitStack() as stack:
        shared = trainers_variables(peers, max_mbit, client_mode=client_mode)
        shared |= {} if name is None else {NAME_VARIABLE: peer_name(name, "--name")}
        shared |= {made_keys.OPEN_VARIABLE: "1"} if is_open else {}
        secret = secret_of(key_file, is_open=is_open)
        access.refuse_a_link(secret)
        if invitation := access.invitation_in(secret):
            if peers > 1:
                raise ValueError(
                    "An invitation gives one seat. For several GPUs, use --ranks, or get an invitation for each."
                )
            join = join or (() if host or port else invitation.addresses)
        if secret and key_file:
            shared |= {access.KEY_FILE_VARIABLE: os.path.abspath(os.path.expanduser(key_file)), access.KEY_VARIABLE: ""}
        if join:
            visitor(join).shutdown()  # one clear error here, instead of a traceback from each trainer
            initial_peers = addresses_in(join)
        else:
            node = stack.enter_context(Node(host_maddrs=addresses.listen_addresses([host] if host else [], port, [])))
            initial_peers = addresses.widest_first(node.get_visible_maddrs())
            say(f"Started a swarm. Join or watch it with --join {initial_peers[0]}")
            say_how_to_join(node, wants_key=not (secret or is_open or made_keys.is_opened()))
        if expiry := invitation and invitation.certificate.expiry():  # by the swarm's clock, which is known now
            raise ValueError(f"This machine cannot join the run: {expiry}. Ask the organiser for a new one.")
        shared[PEERS_VARIABLE] = ",".join(initial_peers)
        command = [sys.executable, *["-m"] * module, script, *arguments]
        environments = [{**os.environ, **shared, **own} for own in _places(peers, ranks or 1)]
        screen = Screen(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="peermean-"))))
        supervisor = Supervisor(Processes(command, ranks, screen), environments, restarts, keep_going, screen)
        status = supervisor.run(stop)
    sys.exit(status)


def _places(peers: int, ranks: int) -> list[dict[str, str]]:
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    listed = map(str, range(torch.cuda.device_count())) if visible is None else visible.replace(",", " ").split()
    gpus = list(itertools.takewhile(_names_a_gpu, listed))  # CUDA stops at the first entry that does not, such as -1
    if 0 < len(gpus) < ranks:
        raise click.UsageError(f"--ranks is {ranks}, and this machine has {len(gpus)} visible GPU(s). Each needs one.")
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, torch.get_num_threads() // (peers * ranks)))
    places = [{RANK_VARIABLE: str(peer), "OMP_NUM_THREADS": threads} for peer in range(peers)]
    for peer, place in enumerate(places if gpus else ()):
        place["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[(peer * ranks + rank) % len(gpus)] for rank in range(ranks))
    return places


def _names_a_gpu(entry: str) -> bool:
    return entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))
