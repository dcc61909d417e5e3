"""Arrays in idx and NumPy files, and their labels."""

import gzip
import hashlib
import socket
import struct
import threading
import tracemalloc
import types
import zipfile

import numpy as np
import pytest

from bamsprod_optax.training._data import idx as _idx
from bamsprod_optax.training._data import memory
from bamsprod_optax.training._data.examples import ReadOptions, Split
from bamsprod_optax.training._data.load import check_learnable, load_data, read, with_encoded_labels
from bamsprod_optax.training._data.units import measure
from tests.helpers import assert_equal

IMAGES = np.random.RandomState(0).randint(256, size=(20, 5, 6)).astype(np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 3
EXPECTED = [Split(IMAGES[..., None], LABELS)] * 2


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    for name, array in zip(_idx._IDX_NAMES, (IMAGES, LABELS) * 2, strict=True):
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(idx(array)))
    return tmp_path


def test_idx_files_zipped_or_not(folder):
    (folder / "train-images-idx3-ubyte.gz").unlink()
    (folder / "train-images.idx3-ubyte").write_bytes(idx(IMAGES))
    assert_equal(load_data(str(folder))[:2], EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no train-labels"),
        (b"", "truncated"),
        (gzip.compress(idx(LABELS))[:-9], "truncated"),
        (gzip.compress(idx(LABELS)[:-1]), "truncated"),
        (gzip.compress(idx(IMAGES)), "not an idx file of labels"),
        (gzip.compress(idx(LABELS[:-1])), "20 inputs but 19 labels"),
    ],
    ids=["missing", "empty", "short gzip", "short idx", "swapped", "mismatched"],
)
def test_bad_idx_files(folder, content, message):
    path = folder / "train-labels-idx1-ubyte.gz"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises((OSError, ValueError), match=message):
        load_data(str(folder))


def test_download_checks_its_checksums(folder, monkeypatch):
    sums = [hashlib.md5((folder / f"{name}.gz").read_bytes()).hexdigest() for name in _idx._IDX_NAMES]
    monkeypatch.setattr(_idx, "_DEBIAN", folder / "absent")
    monkeypatch.setenv("HOME", str(folder / "home"))
    monkeypatch.setitem(_idx.PUBLISHED, "mnist", (f"{folder.as_uri()}/", sums[::-1]))
    with pytest.raises(ValueError, match="does not match the publisher's checksum"):
        load_data("mnist")
    monkeypatch.setitem(_idx.PUBLISHED, "mnist", (f"{folder.as_uri()}/", sums))
    assert_equal(load_data("mnist")[:2], EXPECTED)
    monkeypatch.setitem(_idx.PUBLISHED, "mnist", (f"{folder.as_uri()}/gone/", sums))
    assert_equal(load_data("mnist")[:2], EXPECTED)


@pytest.mark.parametrize(
    "reply",
    [b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nshort", b"HTTP/1.1 404 Not Found\r\n\r\n", b"not HTTP\r\n", b""],
    ids=["cut", "absent", "garbled", "silent"],
)
def test_failed_download_names_the_cure(tmp_path, monkeypatch, reply):
    def answer():
        with server.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(reply)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        monkeypatch.setitem(_idx.PUBLISHED, "mnist", (f"http://127.0.0.1:{server.getsockname()[1]}/", "abcd"))
        with pytest.raises(OSError, match=r"(?s)Could not download .* Try again"):
            _idx._download("mnist", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (IMAGES, LABELS),
        (np.asfortranarray(IMAGES, ">f8")[..., None], LABELS[:, None].astype(float)),
    ],
)
def test_npz_as_people_save_it(tmp_path, images, labels):
    np.savez_compressed(tmp_path / "keras.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    assert_equal(load_data(str(tmp_path / "keras.npz"))[:2], EXPECTED)
    np.savez(tmp_path / "mine.npz", images=images, labels=labels)
    train, test, *_ = load_data(str(tmp_path / "mine.npz"))
    assert len(test.labels) == 4
    assert_equal(np.unique(np.concatenate([train.inputs, test.inputs]), axis=0), np.unique(EXPECTED[0][0], axis=0))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (dict(arr_0=IMAGES, arr_1=LABELS), "needs `images` and `labels`"),
        (dict(images=IMAGES, labels=LABELS, test_images=IMAGES), "both `test_images`"),
        (dict(images=IMAGES, labels=LABELS, x_train=IMAGES[:10], y_train=LABELS[:10]), "both `images` and `x_train`"),
        (dict(images=IMAGES[:, 0, 0], labels=LABELS), "height, width"),
        (dict(images=IMAGES[:, None], labels=LABELS), "channels-first"),
        (dict(images=IMAGES * np.nan, labels=LABELS), "finite"),
        (dict(images=IMAGES * 1e300, labels=LABELS), "finite in float32"),
        (dict(images=IMAGES, labels=1 - np.eye(3)[LABELS]), "one-hot"),
        (dict(images=IMAGES, labels=np.eye(3)[LABELS] / 2), "one-hot"),
        (dict(images=IMAGES, labels=np.where(LABELS, 0.5, np.nan)), "finite number for each label"),
        (dict(images=IMAGES, labels=0 * LABELS), "single class '0'"),
        (dict(images=IMAGES, labels=LABELS, class_names=["a", "b"]), "names 2 classes"),
        (dict(x=np.ones((30, 2)), y=np.arange(30)), "30 different whole numbers.*--task"),
        (dict(x=np.ones((30, 2, 2)), y=2 * np.arange(30)), "30 different whole numbers.*--task"),
        (dict(images=IMAGES, labels=LABELS * np.nan), "nan is neither"),
        (dict(images=IMAGES, labels=["a"] * 20), "single class 'a'"),
        (dict(images=IMAGES, labels=LABELS.astype(object)), r"astype\(str\)"),
        (dict(images=IMAGES[:3], labels=LABELS[:3]), "too few"),
        (dict(images=IMAGES, labels=LABELS, test_images=IMAGES[:, 1:], test_labels=LABELS), "one size"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        load_data(str(tmp_path / "data.npz"))


def test_missing_and_truncated_npz(tmp_path):
    path = tmp_path / "data.npz"
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_data(str(path))
    np.savez(path, images=IMAGES, labels=LABELS)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="not a whole .npz"):
        load_data(str(path))


def test_other_arrays_are_ignored_unless_they_are_a_test_split(tmp_path):
    np.savez(path := tmp_path / "data.npz", images=IMAGES, labels=LABELS, names=np.array(["a", None], object))
    assert [len(split.labels) for split in load_data(str(path))[:2]] == [16, 4]
    np.savez(path, images=IMAGES, labels=LABELS, X_Test=IMAGES, y_Test=LABELS)
    with pytest.raises(ValueError, match="X_Test.*a test split must be both"):
        load_data(str(path))


def test_any_damaged_byte_of_an_npz_is_harmless_or_named(tmp_path):
    path, images, labels = tmp_path / "mine.npz", IMAGES[:2, :2, :2], LABELS[:2]
    np.savez_compressed(path, x_train=images, y_train=labels, x_test=images, y_test=labels)
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        try:
            data = load_data(str(path))
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert_equal(data[:2], [Split(images[..., None], labels)] * 2)


def test_zip_of_other_files_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "mine.npz", "w") as file:
        file.writestr("images", "text")
        file.writestr("labels", "text")
    with pytest.raises(ValueError, match="Save them as"):
        load_data(str(tmp_path / "mine.npz"))


@pytest.mark.parametrize(
    ("arrays", "names", "numbers"),
    [
        (dict(labels=np.array(["b", "c", "a"])[LABELS]), ("a", "b", "c"), (LABELS + 1) % 3),
        (dict(labels=np.array([b"a", b"b", b"c"])[LABELS]), ("a", "b", "c"), LABELS),
        (dict(labels=np.array(["2", "9", "10"])[LABELS]), ("2", "9", "10"), LABELS),
        (dict(labels=np.eye(3, dtype=bool)[LABELS]), ("0", "1", "2"), LABELS),
        (dict(labels=LABELS - 1.0), ("-1", "0", "1"), LABELS),
        (dict(labels=LABELS + 1), (None, "1", "2", "3"), LABELS + 1),  # Output `i` stays the label `i`.
        (dict(labels=LABELS, class_names=["z", "y", "x"]), ("z", "y", "x"), LABELS),
        (dict(labels=LABELS + 1, class_names=["z", "y", "x"]), (None, "z", "y", "x"), LABELS + 1),
    ],
)
def test_labels_as_people_spell_them(tmp_path, arrays, names, numbers):
    np.savez(path := tmp_path / "data.npz", images=IMAGES, test_images=IMAGES, test_labels=arrays["labels"], **arrays)
    data = load_data(str(path))
    assert data.classes.names == names
    assert_equal([data.train.labels, data.test.labels], [numbers] * 2)


def test_the_task_follows_the_labels_unless_it_is_named(tmp_path):
    def classes(labels, **options):
        np.savez(path := tmp_path / "data.npz", images=np.resize(IMAGES, (90, 5, 6)), labels=np.resize(labels, 90))
        return load_data(str(path), ReadOptions(**options)).classes

    assert classes(LABELS / 2) is None and classes(LABELS, task="regression") is None
    assert classes(LABELS / 2, task="classification").names == ("0", "0.5", "1")
    assert len(classes(np.arange(30)).names) == 30


@pytest.mark.parametrize(
    ("trained", "other", "expected"),
    [
        (["a", "b", "c"], ["c", "a", "b"], [2, 0, 1]),
        (["a", "b", "c"], None, [0, 1, 2]),
        (None, ["c", "a", "b"], [0, 1, 2]),
        (["3", "5", "7"], ["7", "3", "5"], [2, 0, 1]),
        (None, ["2", "0", "1"], [2, 0, 1]),
        (["a", "b", "c"], ["a", "b", "d"], "has the classes 'd'"),
    ],
)
def test_classes_match_by_name_where_both_sides_have_names(tmp_path, trained, other, expected):
    for name, names in (("trained", trained), ("other", other)):
        np.savez(tmp_path / name, images=IMAGES, labels=LABELS, **({"class_names": names} if names else {}))
    arguments = read(str(tmp_path / "other.npz"), ReadOptions()), load_data(str(tmp_path / "trained.npz")).classes, ""
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            with_encoded_labels(*arguments)
    else:
        assert_equal(with_encoded_labels(*arguments)[0].labels, np.array(expected)[LABELS])


def test_data_with_nothing_to_learn_is_refused():
    with pytest.raises(ValueError, match="inputs in it are alike"):
        check_learnable(Split(np.tile([1, np.nan], (20, 1)), LABELS), "it")
    with pytest.raises(ValueError, match="labels in it are alike"):
        check_learnable(Split(IMAGES, np.full(20, 0.5)), "it")


def test_the_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    assert_equal(read("digits", ReadOptions()).splits, [Split(load_digits().images[..., None], load_digits().target)])


def test_an_npz_may_hold_a_table(tmp_path):
    rows = IMAGES[:, 0, :2]
    np.savez(
        path := tmp_path / "data.npz", X_train=rows, y_train=LABELS, X_test=rows, y_test=LABELS, columns=["a", "b"]
    )
    data = load_data(str(path))
    assert data.details.columns == ("a", "b")
    assert_equal(data[:2], [Split(rows, LABELS)] * 2)


@pytest.mark.slow
def test_data_is_never_held_more_than_twice(tmp_path):
    images = np.resize(IMAGES, (50_000, 28, 28))
    np.savez(path := tmp_path / "data.npz", images=images, labels=np.resize(LABELS, len(images)))
    tracemalloc.start()
    try:
        data = load_data(str(path))
        data.checksum(), measure(data.train.inputs, by_channel=False)
        assert tracemalloc.get_traced_memory()[1] < 2.2 * images.nbytes
    finally:
        tracemalloc.stop()


def test_data_past_the_limit_is_refused_from_its_header(folder, monkeypatch):
    monkeypatch.setattr(memory, "free", lambda: 5e9)
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=1e9))
    (folder / "train-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 3000, 1000, 1000))
    on_disk, in_memory = r"take 3\.0 GB .* has 1\.0 GB free", r"take 3\.0 GB .* limit here is 2\.0 GB"
    with pytest.raises(OSError, match=on_disk):
        load_data(str(folder))
    for inputs, message in ((np.ones((1, 1, 1)), on_disk), (np.ones((1, 1)), in_memory)):  # A table is never mapped.
        with zipfile.ZipFile(folder / "large.npz", "w") as file:
            for name in ("labels.npy", "images.npy"):
                with file.open(name, "w") as member:
                    np.save(member, inputs)
            file.getinfo("images.npy").file_size = 3 * 10**9
        with pytest.raises((OSError, ValueError), match=message):
            load_data(str(folder / "large.npz"))
