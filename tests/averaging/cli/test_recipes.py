"""What goes into a recipe, and what can come out of one."""

import datetime
import os
import textwrap

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from averaging.limits import MAX_FAULTS, MAX_RECIPE_BYTES
from averaging.recipes import archive
from averaging.recipes.archive import File, Recipe
from averaging.recipes.packing import pack_folder
from averaging.roles.caller import AwayError
from averaging.timeouts import TRIAL_SECONDS
from averaging.volunteering.environments import Environment
from averaging.volunteering.faults import Faults
from averaging.volunteering.hours import Hours
from averaging.volunteering.workplace import Workplace
from peers.admission import access, pasted
from peers.admission.invitations import Organiser
from peers.transport.identity import Identity
from tests.public_runs.conftest import PublicRun

KEY = Organiser.generate()
INVITATION, LINK = (Organiser(KEY).invite("run", "Ada", seats=seats) for seats in (0, 5))


def folder_with(root, files):
    for name, content in {"train.py": "print()", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def test_no_secret_is_shipped_under_any_name_or_in_any_encoding(tmp_path):
    private = {
        "organiser.key": KEY,
        "notes/copy.txt": f"my key:\n{KEY.upper()}".encode("utf-16"),
        "bare.yaml": f"seed: {KEY[5:]}",
        "mail.eml": textwrap.indent("\n".join(textwrap.wrap(INVITATION.text, 20)), "> "),
        "README.md": f"Join with `{LINK.text}`",
        "shared": access.generate(),
        "passphrase.key": "correct horse",
        "node.id": Identity.temporary().stored,
        ".git/config": "",
        "vendor/lib/.git": "gitdir: elsewhere",
        "bare/HEAD": "",
        "bare/objects/x": "",
        ".env": "TOKEN=1",
        "venv/pyvenv.cfg": "",
        "backups/a.state": b"peermean keeper\n",
        "__pycache__/train.pyc": "",
    }
    public = {"vendor/lib/a.py": "# keys begin with pmk1_", "data.bin": bytes(range(256)), "empty": "", "é 1.txt": "x"}
    folder = folder_with(tmp_path / "recipe", private | public)
    (tmp_path / "outside").write_text("private")
    for name, target in {"out": tmp_path / "outside", "in": "data.bin", "loop": ".", "git": ".git/config"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    packed = pack_folder(folder, "./train.py", KEY.encode())
    files = archive.unpack(packed.content).files
    assert files.keys() == {"train.py", "in", *public} and files["in"].content == public["data.bin"]
    assert {"mail.eml", ".git", "out", "node.id"} <= packed.left_out.keys()


@pytest.mark.parametrize(
    ("files", "script", "cause"),
    [
        ({"util.py": f'KEY = ("{KEY[:20]}"\n"{KEY[20:]}")'}, "train.py", "util.py cannot be published"),
        ({"train.py": "def"}, "train.py", "would crash at its start"),
        ({}, "main.py", "no main.py.*train.py"),
        ({}, "../train.py", "There is no"),
        ({"data": bytes(MAX_RECIPE_BYTES)}, "train.py", "64 MiB.*largest so far is data"),
    ],
    ids=["key", "syntax", "missing", "outside", "large"],
)
def test_a_folder_that_cannot_work_is_refused(tmp_path, files, script, cause):
    with pytest.raises(ValueError, match=cause):
        pack_folder(folder_with(tmp_path, files), script, KEY.encode())


@given(
    st.lists(
        st.lists(st.sampled_from(["a", "b", "..", ".", "", "\\", "\0", "~"]), min_size=1).map("/".join), min_size=1
    )
)
def test_whatever_its_names_a_recipe_is_refused_or_stays_in_its_folder(names):
    packed = msgspec.msgpack.encode(Recipe(1, names[0], dict.fromkeys(names, File(b""))))
    try:
        paths = [os.path.normpath(os.path.join("/work", name)) for name in archive.unpack(packed).files]
    except ValueError:
        return
    assert all(each.startswith("/work/") for each in paths) and len(set(paths)) == len(set(names))
    assert not any(one.startswith(f"{other}/") for one in paths for other in paths)


def test_a_new_recipe_replaces_the_old_one_s_files_and_leaves_the_script_s_own(tmp_path):
    place = Workplace(tmp_path, LINK)
    place.lay_out(Recipe(1, "a.py", {"a.py": File(b"1"), "old/b.py": File(b"2")}))
    (place.work / "dataset").write_text("fetched"), (place.work / "a.py").write_text("edited")
    place.lay_out(Recipe(1, "a.py", {"a.py": File(b"1"), "old": File(b"3", is_executable=True)}))
    assert {each.name: each.read_text() for each in place.work.iterdir()} == {
        "a.py": "1",
        "old": "3",
        "dataset": "fetched",
    }
    assert os.access(place.work / "old", os.X_OK)
    (place.work / "out").symlink_to(tmp_path)
    with pytest.raises(OSError, match="leads out"):
        place.lay_out(Recipe(1, "out/x", {"out/x": File(b"")}))
    with pytest.raises(ValueError, match="Another `peermean join`"):
        Workplace(tmp_path, LINK)
    place.close()


@pytest.mark.simulated
def test_only_the_bytes_that_were_signed_last_are_taken_and_publishing_again_mends_the_server(swarm, tmp_path):
    with PublicRun(swarm, tmp_path) as public:
        public.serve(keep_dir=tmp_path / "kept")
        folder, key = folder_with(tmp_path / "recipe", {"weights": os.urandom(700_000)}), public.invite("Ada")
        assert "recipe 1" in public.command("publish", folder).stderr
        (first,) = (tmp_path / "kept").rglob("*.recipe1")
        (folder / "train.py").write_text("print(2)")
        assert "recipe 2" in public.command("publish", folder).stderr
        (second,) = set((tmp_path / "kept").rglob("*.recipe1")) - {first}
        second.write_bytes(first.read_bytes())
        with public.caller(key) as caller:
            with pytest.raises(AwayError, match="not what the organiser signed"):
                caller.fetch(caller.release)
            assert "recipe 2 already" in public.command("publish", folder).stderr
            assert archive.unpack(caller.fetch(caller.release)).files["train.py"].content == b"print(2)"
        (tmp_path / "ada.invite").write_text(key)
        assert "Only a run's organiser" in public.command("publish", folder, key=tmp_path / "ada.invite").stderr
        public.server.shutdown()
        assert "--assist or --keep" in public.command("publish", folder).stderr


@pytest.mark.parametrize(
    ("requirements", "is_kept"),
    [
        ("--extra-index-url https://example.org/whl\nnumpy  # and/or\nx @ git+https://example.org/x.git", True),
        ("./package", False),
        ("-r more.txt", False),
    ],
)
def test_a_fix_to_the_script_keeps_the_environment_unless_that_is_built_from_the_recipe(
    tmp_path, requirements, is_kept
):
    files = ({"requirements.txt": File(requirements.encode()), "a.py": File(each)} for each in (b"1", b"2"))
    assert len({Environment(tmp_path, Recipe(1, "a.py", each)).folder for each in files}) == 2 - is_kept


def test_a_link_is_read_as_it_is_pasted():
    wrapped = "\r\n> ".join(textwrap.wrap(LINK.text.replace("_", "\\_"), 60))
    assert pasted.secret_in(f"Join us: <{wrapped}>. See you!", "LINK") == LINK.text.encode()


@pytest.mark.parametrize(
    "typed", ["22:00-07:00", "22-7", " 22:00 \u2013 7:00 ", "10pm to 7 a.m.", "22.00-07.00", "2200-0700"]
)
def test_hours_mean_the_same_however_they_are_typed(typed):
    day = [datetime.datetime(2030, 1, 1) + datetime.timedelta(minutes=each) for each in range(1440)]
    hours = Hours.parse(typed)
    assert [hours.include(each) for each in day] == [not 7 <= each.hour < 22 for each in day]
    assert hours.next_start(day[600]) == day[22 * 60]


@pytest.mark.parametrize("typed", ["", "22:00", "25:00-07:00", "22:60-7", "13pm-2am", "7-7"])
def test_hours_that_make_no_sense_are_refused(typed):
    with pytest.raises(ValueError, match=r"not like|not a time|no length"):
        Hours.parse(typed)


def test_pauses_grow_and_only_faults_in_a_row_are_hopeless():
    faults = Faults()
    assert [faults.next_pause() for _ in range(11)] == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    for lasted in [*[1] * (MAX_FAULTS - 1), TRIAL_SECONDS, *[1] * (MAX_FAULTS - 2)]:
        faults.on_fault(lasted)
        assert not faults.is_hopeless
    faults.on_fault(1)
    assert faults.is_hopeless and faults.next_pause() == 1
