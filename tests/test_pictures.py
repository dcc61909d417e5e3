"""Folders of pictures as people keep them."""

import numpy as np
import pytest
from PIL import Image

from bamsprod_optax.training._data import memory, pictures
from bamsprod_optax.training._data.examples import Wanted
from bamsprod_optax.training._data.load import load_data, read
from tests.helpers import assert_close, assert_equal

RAMP = np.add.outer(20 * np.arange(6), 15 * np.arange(8)).astype(np.uint8)
PICTURE = Image.fromarray(RAMP)


def write(folder, *names, picture=PICTURE):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(folder / name)
    return str(folder)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("name", "picture", "options", "tolerance"),
    [
        ("a.PNG", PICTURE.convert("RGB"), {}, 0),
        ("a.png", PICTURE.convert("P"), {}, 0),
        ("a.png", PICTURE.convert("RGBA"), {}, 0),
        ("a.png", Image.fromarray(RAMP.astype(np.uint16) * 257), {}, 0),
        ("a.png", Image.fromarray(np.dstack([0 * RAMP, 255 - RAMP])), {}, 0),  # Black ink, on nothing.
        ("a.JPG", PICTURE.convert("CMYK"), dict(quality=100), 2),
        ("a.jpeg", Image.fromarray(np.rot90(RAMP)), dict(quality=100, exif=turned(6)), 2),
        ("a.jpg", Image.fromarray(RAMP[::-1, ::-1]), dict(quality=100, exif=turned(3)), 2),
        ("a.jpg", Image.fromarray(RAMP.repeat(40, 0).repeat(40, 1)), {}, 6),
        ("png.jpg", PICTURE, dict(format="PNG"), 0),
    ],
)
def test_every_form_gives_the_same_pixels(tmp_path, name, picture, options, tolerance):
    picture.save(tmp_path / name, **options)
    assert_close(pictures.read([tmp_path / name], RAMP.shape), RAMP[None, ..., None], tolerance)


def test_the_usual_size_is_upright_and_bounded_and_colour_is_kept(tmp_path):
    Image.new("RGB", (300, 400), "red").save(tmp_path / "phone.jpg", exif=turned(6))
    write(tmp_path, "small.png")
    images = pictures.read([tmp_path / name for name in ("small.png", "phone.jpg", "phone.jpg")])
    assert images.shape == (3, 48, 64, 3)
    assert_close(images[:2, -1, -1], np.array([[RAMP[-1, -1]] * 3, [255, 0, 0]]), 2)


def test_classes_come_from_folders_and_stray_files_are_passed_over(tmp_path, capsys):
    write(tmp_path, "train/1.png", "cafe\u0301/deep/1.png", "cafe\u0301/2.png", "loose.png", ".cache/1.png")
    write(tmp_path, "runs/old/training.png", "runs/old/checkpoints/1.png", "__MACOSX/train/1.png")
    for name in ("train/._1.png", "train/Thumbs.db", ".DS_Store", "train/photo.heic", "runs/old/settings.json"):
        (tmp_path / name).write_text("not a picture")
    (split,) = read(str(tmp_path), Wanted()).splits
    assert split.labels.tolist() == ["cafe\u0301", "cafe\u0301", "train"]
    first, second = capsys.readouterr().err.splitlines()
    assert "photo.heic" in first and "Thumbs" not in first and "loose.png" in second


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("Training", "val")])
def test_train_and_test_folders(tmp_path, train, test):
    write(tmp_path, f"{train}/a/1.png", f"{train}/caf\u00e9/1.png", f"{test}/cafe\u0301/1.png")
    data = load_data(str(tmp_path))
    assert data.classes.names == ("a", "caf\u00e9")
    assert_equal([data.train.labels, data.test.labels], [np.array([0, 1]), np.array([1])])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ((), "holds no pictures"),
        (("1.png",), "one sub-folder per class"),
        (("test/a/1.png",), "no train/"),
        (("train/a/1.png", "car/a/1.png"), "a split or a class"),
    ],
)
def test_bad_layouts(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        load_data(write(tmp_path, *names))


def test_every_unreadable_picture_is_named(tmp_path):
    write(tmp_path, "a/cut.png", "a/good.png", "b/empty.jpg")
    (tmp_path / "a/cut.png").write_bytes((tmp_path / "a/cut.png").read_bytes()[:50])
    (tmp_path / "b/empty.jpg").write_bytes(b"")
    with pytest.raises(ValueError, match=r"cut\.png cannot be read.*\n.*empty\.jpg cannot be read"):
        load_data(str(tmp_path), Wanted(shape=(4, 4)))


def test_a_link_back_up_is_named(tmp_path):
    write(tmp_path, "a/1.png")
    (tmp_path / "a" / "again").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="again links to a folder above"):
        load_data(str(tmp_path))


def test_pictures_past_the_limit_are_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free", lambda: 5e9)
    with pytest.raises(ValueError, match=r"limit here is 2\.0 GB.*--size"):
        pictures.read(["absent.png"] * 3000, (1000, 1000))
