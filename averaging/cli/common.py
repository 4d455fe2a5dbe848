"""Options and habits that the commands share."""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import click

from averaging.environment import CLIENT_MODE_VARIABLE, LOCAL_PEERS_VARIABLE, MAX_MBIT_VARIABLE, PEERS_VARIABLE
from averaging.timeouts import POLL_SECONDS

if TYPE_CHECKING:
    from peers import Node

F = TypeVar("F", bound=Callable[..., Any])

PORT = click.IntRange(0, 65535)


class Finite(click.FloatRange):
    """No comparison with NaN is true, so a plain range lets it through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class _Pasted(click.ParamType):  # type: ignore[type-arg]
    """Text that is parsed later, so that a variable is not split at its spaces."""

    name = "address"
    envvar_list_splitter = "\0"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value)


def join_option(*, required: bool) -> Callable[[F], F]:
    """Where it is required, an invitation may still supply it: see `swarm_of`."""
    return click.option(
        "--join",
        type=_Pasted(),
        multiple=True,
        envvar=PEERS_VARIABLE if required else None,
        help=f"A peer of the swarm. May be repeated.{f' The default is {PEERS_VARIABLE}.' * required}",
    )


key_option = click.option(
    "--key-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The run's access key, or an invitation. The default is PEERMEAN_ACCESS_KEY or PEERMEAN_ACCESS_KEY_FILE.",
)


client_mode_option = click.option(
    "--client-mode", is_flag=True, help="Stay behind the server, so that other homes do not learn this one's address."
)
open_option = click.option(
    "--open", "is_open", is_flag=True, help="Use no key, although other machines can reach this one. Anyone can join."
)
ranks_option = click.option(
    "--ranks",
    type=click.IntRange(1, 64),
    metavar="N",
    help="Processes in each peer, for DDP or FSDP2. They get torchrun's variables, and one GPU each.",
)
max_mbit_option = click.option(
    "--max-mbit", type=float, metavar="B", help="The most megabits a second each way, for each peer."
)


def trainers_variables(peers: int, max_mbit: float | None, *, client_mode: bool) -> dict[str, str]:
    from averaging.arguments import positive

    variables = {LOCAL_PEERS_VARIABLE: str(peers), "PYTHONUNBUFFERED": "1"}
    variables |= {} if max_mbit is None else {MAX_MBIT_VARIABLE: str(positive(max_mbit, "--max-mbit"))}
    return variables | ({CLIENT_MODE_VARIABLE: "1"} if client_mode else {})


def secret_of(key_file: Path | None, *, is_open: bool) -> bytes | None:
    from peers.admission import access

    secret = access.secret_from(key_file)
    if secret and is_open:
        raise click.UsageError(
            f"--open is for a run with no key. Leave it out, or --key-file and {access.KEY_VARIABLE}."
        )
    return secret


def say_how_to_join(node: "Node", *, wants_key: bool) -> None:
    """A new swarm that others can reach has been given a key. Print it, unless the user has chosen."""
    from peers import addresses
    from peers.admission.access import KEY_VARIABLE

    if wants_key and (key := node.host.show_key()):
        address = addresses.widest_first(node.get_visible_maddrs())[0]
        say("Other machines can reach this swarm, so it has been given a key. Keep it private. On each of them, run:")
        say(f"  {KEY_VARIABLE}={key} peermean launch --join {address} SCRIPT")
    elif not wants_key:
        node.host.withdraw_key()


@contextlib.contextmanager
def mistakes_explained() -> Iterator[None]:
    from averaging.errors import AveragingError
    from peers import NodeError
    from peers.text import printable

    try:
        yield
    except (NodeError, AveragingError, ValueError) as error:
        raise click.ClickException(printable(error, 4000)) from error


def addresses_in(join: tuple[str, ...]) -> list[str]:
    from peers.addresses import parse_peers

    parsed = parse_peers(join, "--join")
    if join and not parsed:
        raise ValueError("--join is empty. Give the address that `peermean node` or `peermean launch` printed.")
    return parsed


def swarm_of(join: tuple[str, ...], key_file: Path | None) -> tuple[str, ...]:
    """Return the addresses that were given, or else those in the invitation."""
    from peers.admission import access

    invitation = None if join else access.invitation_in(access.secret_from(key_file))
    if not (join or invitation):
        raise click.UsageError("Missing option '--join'.")
    return invitation.addresses if invitation else join


def write_secret(output: Path, text: str) -> None:
    """Write a new file that only its owner can read."""
    try:
        with open(os.path.expanduser(output), "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            print(text, file=file)
    except FileExistsError:
        raise click.ClickException(f"{output} exists, and a run may depend on it. Choose another name.") from None
    except OSError as error:
        raise click.ClickException(f"Cannot write {output}: {error.strerror}") from None


def visitor(join: tuple[str, ...]) -> "Node":
    """Return a node that only dials out."""
    from peers import Node
    from peers.addresses import LOOPBACK

    return Node(addresses_in(join), host_maddrs=LOOPBACK, client_mode=True)


def lost_contact(node: "Node") -> str:
    """Return a sentence if no initial peer answers any more, and otherwise an empty string."""
    from peers import loop
    from peers.addresses import peer_id_in
    from peers.node import running_host

    for address in node.initial_peers:
        with contextlib.suppress(OSError, EOFError):
            loop.run(running_host(node).network.round_trip(str(peer_id_in(address)), [address]))
            return ""
    return "No initial peer answers any more, so new peers cannot be found until one is back."


def warn_if_private(given_out: list[str]) -> None:
    """Say so if nobody outside this machine's network can join at any of these addresses."""
    from peers.addresses import host_of, is_loopback, is_private, widest_first

    if all(map(is_private, given_out)):
        best = widest_first(given_out)[0]
        who = "Only this machine can join" if is_loopback(best) else "Only its own network can join"
        say(
            f"{who}, because the address {host_of(best)} cannot be reached from outside. For volunteers on the "
            "internet, start the node with --host 0.0.0.0, and on a cloud server or behind a router also with "
            "--announce /ip4/PUBLIC_IP/tcp/PORT. Then give out the address that it prints."
        )


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a reader that has gone is no reason to stop
        click.echo(text, file=sys.stderr)


class Stop:
    """Takes note of SIGINT and SIGTERM. An exception raised in the middle of importing torch can abort the process."""

    def __init__(self, *more_signals: signal.Signals) -> None:
        self.signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM, *more_signals):
            signal.signal(number, lambda received, _: self.signals.append(received))

    @classmethod
    def with_hangups(cls) -> Self:
        """For a command whose children must not outlive its terminal, unless that was asked for with `nohup`."""
        return cls(*(each for each in (signal.SIGHUP, signal.SIGQUIT) if signal.getsignal(each) is not signal.SIG_IGN))

    def __bool__(self) -> bool:
        return bool(self.signals)

    def sleep(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not self and time.monotonic() < until:
            time.sleep(min(POLL_SECONDS, seconds))
