"""Large data is converted once and memory-mapped, and is the same data as when it is read into memory."""

import concurrent.futures
import gzip
import os
import struct
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bamsprod_optax.training._data import mapped, memory, pictures
from bamsprod_optax.training._data.examples import ReadOptions, Rows
from bamsprod_optax.training._data.load import load_data
from bamsprod_optax.training._data.units import measure

IMAGES, LABELS = np.random.RandomState(0).randint(256, size=(20, 6, 5), dtype=np.uint8), np.arange(20) % 2


def npz():
    np.savez_compressed("data.npz", images=np.asfortranarray(IMAGES, ">f8"), labels=LABELS)
    return "data.npz"


def idx():
    Path("idx").mkdir()
    for split in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, *IMAGES.shape) + IMAGES.tobytes()
        Path("idx", f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        Path("idx", f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I20B", 0x801, 20, *LABELS))
    return "idx"


def folder():
    """The last pictures bring colour, and then 16 bits."""
    late = {17: np.dstack(IMAGES[:3]), 19: IMAGES[0].astype(np.uint16) * 99}
    for row, image in enumerate(IMAGES):
        Path("folder", str(row % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(late.get(row, image)).save(f"folder/{row % 2}/{row:02}.png")
    return "folder"


def cached():
    return list(Path(os.environ["XDG_CACHE_HOME"]).rglob("data"))


@pytest.mark.parametrize("write", [npz, idx, folder])
def test_mapped_data_is_the_same_data(write, monkeypatch, capsys):
    expected = load_data(source := write())
    assert not cached()
    monkeypatch.setattr(mapped, "LARGE", 100)
    found = load_data(source)
    assert "Converting" in capsys.readouterr().err and isinstance(found.train.inputs, np.memmap | Rows)
    for ours, theirs in zip(found[:2], expected[:2], strict=True):
        np.testing.assert_array_equal(ours.inputs[:], theirs.inputs, strict=True)
    assert measure(found.train.inputs, by_channel=False) == measure(expected.train.inputs, by_channel=False)
    monkeypatch.delattr(pictures, "_pixels")
    for options in (ReadOptions(), ReadOptions(shape=expected.train.inputs.shape[1:])):  # As when a run resumes.
        assert load_data(source, options).checksum() == expected.checksum()
    assert not capsys.readouterr().err


def test_other_settings_or_changed_files_are_converted_again(monkeypatch):
    monkeypatch.setattr(mapped, "LARGE", 100)
    first = load_data(source := folder())
    assert load_data(source, ReadOptions(shape=(6, 5, 1))).train.inputs.shape == (16, 6, 5, 1)
    before = os.stat("folder/0/00.png")
    Image.fromarray(IMAGES[5]).save("folder/0/00.png")
    os.utime("folder/0/00.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_data(source).checksum() != first.checksum()
    assert len(cached()) == 2  # The outdated copy is gone.


@pytest.mark.slow
def test_data_that_memory_cannot_hold_is_never_read_whole(monkeypatch):
    images = np.resize(IMAGES, (140_000, 28, 28))
    np.savez("data.npz", images=images, labels=np.resize(LABELS, len(images)))
    monkeypatch.setattr(memory, "free", lambda: 1e9)
    tracemalloc.start()
    try:
        load_data("data.npz").checksum()
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 5
    finally:
        tracemalloc.stop()


def test_a_failed_conversion_leaves_nothing_and_names_the_cure(monkeypatch):
    monkeypatch.setattr(mapped, "LARGE", 100)
    Path(source := folder(), "1", "19.png").write_bytes(b"broken")
    with pytest.raises(ValueError, match="19.png cannot be read"):
        load_data(source, ReadOptions(shape=(6, 5)))
    assert not cached()
    monkeypatch.setenv("XDG_CACHE_HOME", npz())
    with pytest.raises(OSError, match="Set XDG_CACHE_HOME"):
        load_data("data.npz")


def test_of_several_readers_only_one_converts():
    entry, writes = mapped.entry([npz()], None), []

    def write(target):
        writes.append(target)
        time.sleep(0.1)
        target.write_text("whole")

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: mapped.convert_once(entry, 5, "data", write).read_text(), range(3)))
    assert found == ["whole"] * 3 and len(writes) == 1
