"""Input as people really type, paste and save it."""

import os
import tempfile
import textwrap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from averaging import SyncGradients
from averaging.transfer.weights import Weights, unplaced
from peers import Node, addresses
from peers.admission import access
from peers.admission.invitations import Organiser
from tests.averaging.cli.tools import invoke
from tests.averaging.strategies.trainee import Trainee
from tests.helpers import all_same, copies

KEY = "pmk1_" + "0123456789abcdef" * 4


@pytest.mark.parametrize("typed", [KEY.upper(), KEY[:5] + KEY[5:].upper(), f"{KEY[:30]}\r\n{KEY[30:]}".capitalize()])
def test_a_key_in_another_case_is_the_same_key(typed):
    assert access.secret_from(typed) == KEY.encode()


@pytest.mark.parametrize("place", [0, 1, 2, 3, 4, 5, 68])
def test_a_key_that_has_lost_a_letter_is_refused(place):
    with pytest.raises(ValueError, match="not a whole key"):
        access.secret_from(KEY[:place] + KEY[place + 1 :])


ORGANISER = "pmo1_" + "fedcba9876543210" * 4
PEER = "p2p/12D3KooWD3eckifWpRn9wQpMG9R9hX3sD158z7EqHWmweQAJU5SA"
INVITATION = Organiser(ORGANISER).invite("run", "Ada", [f"/ip4/203.0.113.5/tcp/31337/{PEER}"]).text
each_secret = pytest.mark.parametrize("secret", [KEY, ORGANISER, INVITATION], ids=["key", "organiser", "invitation"])


def wrapped(text, separator, width=30):
    return separator.join(textwrap.wrap(text, width))


FORMS = {
    "mail quoting": lambda text: "> " + wrapped(text, "\n> "),
    "quoted twice": lambda text: "On Monday, Grace wrote:\r\n>> " + wrapped(text, "\r\n>> ") + "\r\n>> Cheers",
    "soft breaks": lambda text: wrapped(text, "=\r\n"),
    "a shell's breaks": lambda text: wrapped(text, "\\\n  "),
    "a break in the prefix": lambda text: wrapped(text, "\n", 3),
    "lines that were joined": lambda text: wrapped(text, " "),
    "angle brackets": "<{}>".format,
    "a link": "[your invitation]({})".format,
    "a code fence": "```text\n{}\n```\n".format,
    "bold": "**{}**".format,
    "escaped for Markdown": lambda text: text.replace("_", "\\_"),
    "a greeting": "Hello Ada,\n\nhere it is:\n\n{}\n\nBest,\nGrace".format,
    "a sentence": "Use {}. Save it as my.invite".format,
    "a variable": "export PEERMEAN_ACCESS_KEY='{}'".format,
    "JSON": '{{"key": "{}"}}'.format,
    "twice": "{0}\n\n> {0}".format,
    "invisible characters": lambda text: "\ufeff" + wrapped(text, "\u200b") + "\u00ad\u00a0",
    "Windows-1252": lambda text: f"Grüße,\r\n{text}\r\n".encode("cp1252"),
    "UTF-16": lambda text: f"Hi\r\n{text}\r\n".encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
}


@each_secret
@pytest.mark.parametrize("form", FORMS)
def test_a_pasted_secret_is_the_clean_one_and_a_damaged_one_is_refused(secret, form, tmp_path):
    pasted = FORMS[form](secret)
    (tmp_path / "saved").write_bytes(pasted if isinstance(pasted, bytes) else pasted.encode())
    assert access.secret_from(pasted) == access.secret_from(tmp_path / "saved") == secret.encode()
    with pytest.raises(ValueError, match="not a whole key"):
        access.secret_from(FORMS[form](secret[:40] + secret[41:]))


@each_secret
@given(before=st.text(max_size=20), after=st.text(max_size=20), lost=st.integers(0, 3), place=st.integers(5, 60))
def test_text_with_a_prefix_is_never_a_passphrase(secret, before, after, lost, place):
    try:
        found = access.secret_from(f"{before} {secret[:place]}{secret[place + lost :]}. {after}")
    except ValueError as error:
        assert lost and secret[10:30] not in str(error)
    else:
        assert found == secret.encode()


def test_two_different_secrets_and_a_word_for_a_missing_digit_are_refused():
    with pytest.raises(ValueError, match="2 different keys"):
        access.secret_from(f"{KEY}\n{INVITATION}")
    with pytest.raises(ValueError, match="not a whole key"):
        access.secret_from(f"{KEY[:-1]}\nA friend")


@pytest.mark.parametrize(
    ("hosts", "said"),
    [
        (["ip4/127.0.0.1"], "Only this machine can join"),
        (["ip4/127.0.0.1", "ip4/10.0.0.4"], "address 10.0.0.4 cannot be reached from outside"),
        (["ip4/100.64.1.1"], "Only its own network"),
        (["ip6/fd00::1"], "Only its own network"),
        (["ip4/172.31.0.9", "ip4/203.0.113.5"], ""),
        (["dns4/example.org"], ""),
    ],
)
def test_invite_says_when_its_address_cannot_be_reached_from_outside(hosts, said):
    join = ",".join(f"/{host}/tcp/31337/{PEER}" for host in hosts)
    result = invoke("invite", "--run", "run", "--name", "Ada", "--join", join, PEERMEAN_ACCESS_KEY=ORGANISER)
    assert result.stdout.startswith("pmi1_") and said in result.stderr and bool(said) == bool(result.stderr)


@pytest.mark.parametrize("own", ["Correct Horse", "ABCDEF12" * 8])
def test_a_key_of_one_s_own_stays_as_it_is(own):
    assert access.secret_from(own) == own.encode()


def test_the_printed_list_of_addresses_can_be_pasted(shared_swarm):
    visible = [*shared_swarm.bootstrap.get_visible_maddrs(), *shared_swarm.nodes[0].get_visible_maddrs()]
    assert addresses.parse_peers(str(visible)) == list(map(str, visible))


def test_a_temporary_folder_that_is_long_in_bytes_is_no_obstacle(monkeypatch):
    with tempfile.TemporaryDirectory(prefix="папка" * 9) as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with Node() as node:
            assert str(node.peer_id) in str(node.get_visible_maddrs()[0])


def test_a_checkpoint_gets_the_mode_of_any_new_file(tmp_path):
    (tmp_path / "other").touch()
    Weights("run", 1, unplaced(1), {"w": torch.zeros(1)}).save(tmp_path / "model")
    assert os.stat(tmp_path / "model").st_mode == os.stat(tmp_path / "other").st_mode


def test_a_function_as_scheduler_and_a_count_that_cannot_be_added_up_are_named(run):
    trainee = Trainee()
    with pytest.raises(TypeError, match="LambdaLR"):
        run.attach(trainee.optimizer, SyncGradients(), scheduler=lambda step: 1)
    before = copies(trainee.attach(run, SyncGradients(target_batch_size=4)).weights)
    trainee.handle.record(samples=1e39)
    with pytest.raises(ValueError, match=r"samples is 1e\+39"):
        trainee.train([0])
    assert all_same([before, trainee.weights])
