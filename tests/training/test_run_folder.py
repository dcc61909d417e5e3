"""The trainer loses nothing: not the user's files, and not its own in silence."""

import json
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

from bamsprod_optax._runs import checkpoints
from bamsprod_optax._runs.settings import Settings
from tests.helpers import FIXTURES, run, run_tiny, start


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "v4" / "run", tmp_path / "run")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('{"mine": 1}')
    return path


@pytest.mark.parametrize("name", ["checkpoints/0/weights.pt", "metrics.jsonl", "training.png", "settings.json"])
def test_a_folder_whose_files_a_run_would_replace_is_left_alone(tmp_path, name):
    put(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=f"{name.split('/')[0]}.* another"):
        run("train", "--out", tmp_path)
    assert contents(tmp_path) == before


def test_a_run_keeps_what_the_user_adds_to_it(folder, capsys):
    names = "notes.txt", "metrics.partial", "checkpoints/5/a", "checkpoints/10/a", "checkpoints/10/params/a"
    mine = [put(folder / name) for name in names]
    Image.new("L", (1, 1)).save(folder / "confusion.png")
    run_tiny("train", "--out", folder)
    run_tiny("evaluate", folder)
    assert all(path.read_text() == '{"mine": 1}' for path in mine)
    assert len(contents(folder / "checkpoints" / "10")) == 3
    assert (folder / "confusion.png").stat().st_size < 100 and "--plot" in capsys.readouterr().err


def test_a_replaced_checkpoint_takes_no_room_in_a_trash_and_stays_whole_in_a_backup(folder, tmp_path, monkeypatch):
    """Google Drive moves a deleted file to its trash."""
    checkpoint, trashed = checkpoints.latest(folder), []
    paths = [checkpoint.path / name for name in checkpoint.files]
    (backup := tmp_path / "backup").hardlink_to(linked := checkpoint.path / "settings.json")
    before = backup.read_bytes()
    monkeypatch.setattr(Path, "unlink", lambda path, missing_ok: trashed.append((path, path.stat().st_size)))
    checkpoints.remove(checkpoint)
    assert dict(trashed) == dict.fromkeys(paths, 0) | {linked: len(before)} and backup.read_bytes() == before


def test_a_changed_byte_in_any_file_of_a_checkpoint_is_named(folder):
    files = contents(folder / "checkpoints")
    for path, data in files.items():
        if data:
            middle = len(data) // 2
            path.write_bytes(data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
            with pytest.raises(ValueError, match="checkpoints/10 is damaged"):
                checkpoints.latest(folder)
            path.write_bytes(data)
    assert len(files) > 20 and checkpoints.latest(folder).step == 10


def change_seed(folder):
    (folder / "settings.json").write_text(json.dumps(json.loads((folder / "settings.json").read_text()) | {"seed": 1}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (change_seed, "from a run whose seed is 0, not 1"),
        (lambda folder: (folder / "checkpoints/10").rename(folder / "checkpoints/20"), "holds step 10"),
        (lambda folder: shutil.copytree(FIXTURES / "v3/run/checkpoints/10", folder / "checkpoints/15"), "15 is dam"),
        (lambda folder: (folder / "checkpoints/10/classifier.json").unlink(), "classifier.json is missing"),
    ],
    ids=["edited", "renamed", "foreign", "incomplete"],
)
def test_a_checkpoint_that_is_not_the_runs_is_neither_exported_nor_resumed(folder, change, message):
    change(folder)
    before, seed = contents(folder), Settings.read(folder).seed
    for arguments in (("export", folder, folder / "model.safetensors"), ("train", "--seed", seed, "--out", folder)):
        with pytest.raises(SystemExit, match=message):
            run_tiny(*arguments)
    assert contents(folder) == before


@pytest.mark.parametrize("when", ["before training", "while saving"])
def test_a_full_disk_is_named_and_the_last_checkpoint_stays(folder, monkeypatch, when):
    if when == "before training":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: mock.Mock(free=1000))
    else:  # As TensorStore words it.
        error = ValueError("RESOURCE_EXHAUSTED: Error writing local file [OS error 28: ENOSPC No space left on device]")
        monkeypatch.setattr(
            checkpoints,
            "_digest",
            lambda path, digest=checkpoints._digest: (
                digest(path) if "10" in path.parts else mock.Mock(side_effect=error)()
            ),
        )
    with pytest.raises(SystemExit, match="disk is (too )?full.*Free some space"):
        run_tiny("train", "--out", folder)
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["10"] and checkpoints.latest(
        folder
    ).step == 10


def at_a_terminal(*arguments, first=""):
    """A process that was started in the background ignores Ctrl-C, and so do its children."""
    code = "import signal, sys, _bamsprod_command; signal.signal(signal.SIGINT, signal.default_int_handler)"
    return start("-c", f"{code}\n{first}\n_bamsprod_command.main()", *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_one_trainer_at_a_time_and_no_lock_outlives_it(tmp_path, number):
    process = at_a_terminal("train", "--steps", 10**9, "--out", tmp_path)
    try:
        while process.poll() is None and not (tmp_path / "settings.json").exists():
            time.sleep(0.05)
        with pytest.raises(SystemExit, match="Another trainer"):
            run("train", "--data", "absent, and not looked for", "--out", tmp_path)
        process.send_signal(number)
        errors = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert "Traceback" not in errors and ("resumes" in errors) == (number == signal.SIGINT)
    run_tiny("train", "--out", tmp_path)  # A run with no checkpoint holds no other back.
    assert Settings.read(tmp_path).steps == 20


def test_ctrl_c_is_quiet_while_jax_is_imported():
    hook = "lambda event, args: event == 'import' and args[0] == 'jax' and signal.raise_signal(signal.SIGINT)"
    process = at_a_terminal(first=f"sys.addaudithook({hook})")
    assert process.communicate(timeout=60)[1].strip().startswith("bamsprod: interrupted")
