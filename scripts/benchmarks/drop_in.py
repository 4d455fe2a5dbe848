"""One script in the manner of hivemind's quick start, run on both libraries: the time to a loss, and then a kill."""

import argparse
import importlib
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time

PEERS = 3
LOSS = 0.6  # on the held-out digits
BATCH_SECONDS = 0.05  # in place of a larger model's time
EPOCHS_AFTER_KILL = 4
LOCAL = {"host_maddrs": ["/ip4/127.0.0.1/tcp/0"], "nat_port_map": False, "auto_nat": False, "start": True}


def train(library: str, initial_peers: list[str]) -> None:
    import hivemind
    import torch
    from sklearn.datasets import load_digits

    torch.set_num_threads(1)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    torch.manual_seed(os.getpid())
    dht = hivemind.DHT(initial_peers=initial_peers, **LOCAL)
    optimizer = importlib.import_module(library).Optimizer(
        dht=dht,
        run_id="digits",
        batch_size_per_step=32,
        target_batch_size=2048,
        optimizer=torch.optim.Adam(model.parameters(), 0.01),
        matchmaking_time=3.0,
        averaging_timeout=10.0,
    )
    print(json.dumps(str(dht.get_visible_maddrs()[0])), flush=True)
    sys.stdin.readline()
    for _ in range(100_000):
        epoch = optimizer.local_epoch
        rows = torch.randint(1400, [32])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        time.sleep(BATCH_SECONDS)
        optimizer.step()
        if optimizer.local_epoch != epoch:
            loss = torch.nn.functional.cross_entropy(model(images[1400:]), labels[1400:]).item()
            print(json.dumps([optimizer.local_epoch, loss]), flush=True)


def measure(library: str) -> str:
    peers: list[subprocess.Popen] = []
    addresses: list[str] = []
    epochs: queue.SimpleQueue = queue.SimpleQueue()

    def listen(rank: int) -> None:
        for line in peers[rank].stdout:
            epochs.put((rank, time.monotonic(), *json.loads(line)))

    try:
        for _ in range(PEERS):
            command = [sys.executable, "-m", __spec__.name, "--train", library, *addresses[:1]]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            peers.append(subprocess.Popen(command, text=True, start_new_session=True, **pipes))
            addresses.append(json.loads(peers[-1].stdout.readline()))
        began = time.monotonic()
        for rank, peer in enumerate(peers):
            print(file=peer.stdin, flush=True)
            threading.Thread(target=listen, args=[rank], daemon=True).start()
        reports = iter(lambda: epochs.get(timeout=120), None)
        _, reached, epoch, _ = next(each for each in reports if each[0] == 0 and each[3] <= LOSS)
        time.sleep(0.5)
        os.killpg(peers[-1].pid, signal.SIGKILL)
        later = list(itertools.takewhile(lambda each: each[2] <= epoch + EPOCHS_AFTER_KILL, reports))
    finally:
        for peer in peers:
            os.killpg(peer.pid, signal.SIGKILL)
            peer.wait()
    times = [reached, *(when for rank, when, *_ in later if rank == 0)]
    losses = [{number: loss for rank, _, number, loss in later if rank == survivor} for survivor in (0, 1)]
    common = [number for number in losses[0].keys() & losses[1].keys() if number > epoch]
    return (
        f"{library}: loss {LOSS} after {reached - began:.1f} s and {epoch} epochs. After a kill, the longest epoch "
        f"takes {max(b - a for a, b in itertools.pairwise(times)):.1f} s, and the survivors' losses are equal in "
        f"{sum(losses[0][each] == losses[1][each] for each in common)} of {len(common)} epochs."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark drop_in", description=__doc__)
    parser.add_argument("--train", nargs="+", help=argparse.SUPPRESS)
    if role := parser.parse_args().train:
        train(role[0], role[1:])
    for name in ("averaging", "hivemind"):
        print(measure(name), flush=True)
