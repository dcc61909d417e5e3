"""Folders of pictures as people keep them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from bamsprod_optax.training._data import memory, pictures
from bamsprod_optax.training._data.examples import ReadOptions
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
        ("a.tif", Image.fromarray(RAMP.astype(np.int32)), {}, 0),
        ("a.tif", Image.fromarray(RAMP.astype(np.float32)), {}, 0),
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


def png(path, pixels):
    """Pillow cannot write 16-bit colour. Each row takes the filter that subtracts the pixel to its left."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = pixels.shape
    header = struct.pack(">2I5B", width, height, 16, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    differences = np.diff(pixels.astype(">u2").view(np.uint8), axis=1, prepend=np.uint8(0))
    data = zlib.compress(b"".join(b"\1" + row.tobytes() for row in differences))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b""))
    return path


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_sixteen_bits_are_kept(tmp_path, channels):
    pixels = np.random.RandomState(0).randint(2**16, size=(6, 8, channels))
    expected = pixels / 257
    if channels % 2 == 0:
        expected[..., :-1] = 255 - (255 - expected[..., :-1]) * expected[..., -1:] / 255
    assert_close(pictures.read([png(tmp_path / "a.png", pixels)]), expected[None], 1e-4)


def test_sixteen_bit_colour_in_planes_is_refused(tmp_path):
    PICTURE.convert("RGB").save(path := tmp_path / "a.tif")
    planar = path.read_bytes().replace(struct.pack("<HHIH", 284, 3, 1, 1), struct.pack("<HHIH", 284, 3, 1, 2))
    path.write_bytes(planar.replace(struct.pack("<3H", 8, 8, 8), struct.pack("<3H", 16, 16, 16)))
    with pytest.raises(ValueError, match="separate planes"):
        pictures.read([path], (6, 8))


def test_earlier_pictures_gain_the_channels_and_depth_of_later_ones(tmp_path):
    write(tmp_path, "grey.png")
    write(tmp_path, "ink.png", picture=Image.fromarray(np.dstack([0 * RAMP + 255, RAMP])))  # White, on nothing.
    png(tmp_path / "dim.png", dim := np.dstack([RAMP, 0 * RAMP, 0 * RAMP]))
    paths, full = [tmp_path / name for name in ("grey.png", "ink.png", "dim.png")], 0 * RAMP + 255
    assert_equal(pictures.read(paths[:2]), np.stack([np.dstack([RAMP, full]), np.dstack([full, RAMP])]))
    expected = [[RAMP, RAMP, RAMP, full], [full, full, full, RAMP], [dim / 257, full]]
    assert_close(pictures.read(paths), np.stack(list(map(np.dstack, expected))), 1e-4)
    assert pictures.read(paths[:1]).dtype == np.uint8


def test_a_model_of_an_earlier_release_gets_bytes_on_white(tmp_path):
    write(tmp_path, "deep.png", picture=Image.fromarray(RAMP.astype(np.uint16) * 257 + 100))
    write(tmp_path, "ink.png", picture=Image.fromarray(np.dstack([0 * RAMP, 255 - RAMP])))
    assert_equal(pictures.read(sorted(tmp_path.iterdir()), eight_bit=True), np.stack([RAMP[..., None]] * 2))


# How each EXIF orientation stores an upright picture.
STORED = {2: np.fliplr(RAMP), 3: np.rot90(RAMP, 2), 5: RAMP.T, 6: np.rot90(RAMP), 8: np.rot90(RAMP, -1)}


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_rotated_tiffs_are_upright(tmp_path, compression, scale):
    for orientation, stored in STORED.items():
        path = tmp_path / "a.tif"
        Image.fromarray(stored * scale).save(path, tiffinfo={0x0112: orientation}, compression=compression)
        assert_equal(pictures.read([path]), RAMP[None, ..., None])


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        (dict(class_depth=1), "xxyy"),
        (dict(class_depth=2), "abab"),
        (dict(class_names=("x", "y", "z")), "xxyy"),
        (dict(class_names=("a", "b")), "abab"),
    ],
)
def test_a_flag_or_the_models_classes_settle_an_unclear_layout(tmp_path, options, labels):
    folder = write(tmp_path, "x/a/1.png", "x/b/1.png", "y/a/1.png", "y/b/1.png")
    assert ["".join(split.labels) for split in read(folder, ReadOptions(**options)).splits] == [labels]


@pytest.mark.parametrize("inner", [("train", "test"), ("images",)])
def test_classes_may_share_folders_that_cannot_be_classes(tmp_path, inner):
    folder = write(tmp_path, *(f"{pet}/{name}/1.png" for pet in ("cat", "dog") for name in inner))
    assert set(read(folder, ReadOptions()).splits[0].labels) == {"cat", "dog"}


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
    (split,) = read(str(tmp_path), ReadOptions()).splits
    assert split.labels.tolist() == ["caf\u00e9", "caf\u00e9", "train"]
    first, second = capsys.readouterr().err.splitlines()
    assert "photo.heic" in first and "Thumbs" not in first and "loose.png" in second


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "test"), ("Training", "val"), ("training_set", "test_set"), ("seg_train/seg_train", "segTest2")],
)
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
        (("test/a/1.png",), "splits or classes"),
        (("train/a/1.png", "car/a/1.png"), "splits or classes"),
        (("lernen/a/1.png", "lernen/b/1.png", "pruefen/a/1.png"), "splits or classes.*--class-depth 2"),
        (("train/1.png", "test/1.png"), "no classes in them"),
        (("photos/a/1.png", "photos/b/1.png"), "single class 'photos'"),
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
        load_data(str(tmp_path), ReadOptions(shape=(4, 4)))


def test_a_class_may_have_the_name_of_its_split(tmp_path):
    folder = write(tmp_path, "train/train/old/1.png", "train/car/1.png", "test/train/1.png")
    assert [split.labels.tolist() for split in read(folder, ReadOptions()).splits] == [["car", "train"], ["train"]]


def test_a_link_back_up_is_named(tmp_path):
    write(tmp_path, "a/1.png")
    (tmp_path / "a" / "again").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="again links to a folder above"):
        load_data(str(tmp_path))


def test_pictures_past_the_limit_are_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free", lambda: 5e9)
    with pytest.raises(ValueError, match=r"limit here is 2\.0 GB.*--size"):
        pictures.read(["absent.png"] * 3000, (1000, 1000))
