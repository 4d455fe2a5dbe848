"""Stores what the installed release writes and offers: `python -m tests.compatibility.record FOLDER`."""

import sys
import time
from pathlib import Path

import torch

from averaging.testing import LocalSwarm
from peers import Node
from peers.admission import access
from tests.averaging.cli.tools import invoke, start
from tests.compatibility import recipes
from tests.compatibility.surface import surface


def record(folder, swarm):
    node, expected = swarm.nodes[0], {}
    for name, strategy in recipes.STRATEGIES.items():
        trainer = recipes.Trainer(node, strategy, seed=0)
        trainer.train(range(recipes.SAVED_AT))
        torch.save(trainer.averager.state_dict(), folder / f"{name}.pt")
        saved = trainer.values()
        if name == "sync":
            output = folder / "weights.safetensors"
            invoke("checkpoint", "--join", swarm.initial_peers[0], "--run", recipes.RUN, "-o", output)
        trainer.train(range(recipes.SAVED_AT, recipes.LAST_STEP))
        trainer.averager.flush()
        expected[name] = {"saved": saved, "final": trainer.values()}
        trainer.averager.shutdown()

    recipes.fit_with_lightning(node, seed=0, epochs=1)[0].save_checkpoint(folder / "lightning.ckpt")
    expected["lightning"] = recipes.fit_with_lightning(node, 9, 2, folder / "lightning.ckpt")[1]

    invoke("keygen", "--output", folder / "test-only.key")
    expected["proof"] = access.key_for(recipes.RUN, folder / "test-only.key").proof("A", "B", b"a", b"b").hex()
    with Node(identity_path=folder / "test-only.identity") as named:
        expected["peer_id"] = str(named.peer_id)
    torch.save(expected, folder / "expected.pt")
    (folder / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(surface())))


def record_a_public_run(folder, swarm):
    """What the organiser's server holds once a volunteer has trained, and another has been revoked."""
    key, invitation = folder / "test-only.organiser", folder / "test-only.invite"
    invoke("keygen", "--organiser", "-o", key)
    kept = ["--keep", recipes.RUN, "--keep-dir", folder / "kept", "--dashboard", 0, "--history", folder / "history"]
    server = start("node", "--key-file", key, "--assist", recipes.RUN, *kept)
    address = server.stdout.readline().strip()
    run = ["--key-file", key, "--run", recipes.RUN, "--join", address]
    invoke("invite", *run, "--name", "Ada", "--days", 36_500, "-o", invitation)
    invoke("invite", *run, "--name", "Eve", "--days", 36_500, "-o", folder / "test-only.revoked")
    invoke("revoke", *run, "Eve")
    node = swarm.add_node(initial_peers=[address])
    trainer = recipes.Trainer(node, recipes.STRATEGIES["diloco"], seed=0, access_key=invitation)
    trainer.train(range(recipes.SAVED_AT))
    trainer.averager.flush()
    time.sleep(10)  # for the dashboard to see it
    saved = trainer.values()
    trainer.train(range(recipes.SAVED_AT, recipes.LAST_STEP))
    server.terminate(), server.wait()
    trainer.averager.shutdown()
    for lock in (folder / "kept").glob(".*"):
        lock.unlink()
    torch.save({"saved": saved, "later": trainer.values()}, folder / "public.pt")


if __name__ == "__main__":
    with LocalSwarm(1) as local:
        record(Path(sys.argv[1]), local)
        record_a_public_run(Path(sys.argv[1]), local)
