"""Picture files as one array, on a scale from 0 to 255."""

import contextlib
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import ExifTags, Image, ImageOps

from bamsprod_optax.training._data import mapped, memory
from bamsprod_optax.training._data.examples import Shape

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
LONGEST_SIDE = 64  # unless `--size` says otherwise
_FORMATS = "PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF"  # Whatever its suffix, no file reaches another decoder.
_SURVEYED, _MOST_NAMED = 1000, 10
_LUMA = np.float32([[0.299], [0.587], [0.114]])  # as in Pillow's conversion to grey
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


@contextlib.contextmanager
def _open(path: str) -> Iterator[Image.Image]:
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and garbles one that is stored rotated.
        with open(path, "rb") as stream, Image.open(stream, formats=_FORMATS) as image:
            yield image
    except Exception as error:  # Pillow's decoders raise errors of many unrelated types.
        raise ValueError(f"{path} cannot be read as a picture ({error}). Replace or remove it.") from error


def _upright_size(path: str) -> tuple[int, int]:
    """Returns (height, width) once the picture is turned upright."""
    with _open(path) as image:
        if image.format == "TIFF":  # Pillow turns these itself, and forgets the orientation once it has loaded them.
            image.load()
        return image.size if image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else image.size[::-1]


def _usual_size(paths: Sequence[str]) -> Shape:
    sizes = list(map(_upright_size, paths[:: -(-len(paths) // _SURVEYED)]))
    usual = [statistics.median_low(sides) for sides in zip(*sizes, strict=True)]
    return tuple(max(round(side * min(LONGEST_SIDE / max(usual), 1)), 1) for side in usual)


def _raw_mode(tile: tuple) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) else tile[3])


def _low_bytes(path: str) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour. Decoding in the other byte order gives the low one."""
    with open(path, "rb") as stream, Image.open(stream, formats=_FORMATS) as image:
        mode = _raw_mode(image.tile[0])
        swapped = "ARGB" if mode == "LA;16B" else mode[:-1] + _OTHER_BYTE_ORDER[mode[-1]]
        image.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in image.tile
        ]
        pixels = np.asarray(ImageOps.exif_transpose(image))
    return pixels[..., [0, 0, 0, 2]] if mode == "LA;16B" else pixels


def _deep_pixels(path: str, image: Image.Image) -> np.ndarray | None:
    """Returns RGB or RGBA in float32 if a value has over 8 bits. 32-bit values have no standard range, and stay."""
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, ())
    if len(bits) > 1 and max(bits) > 8 and tags.get(ExifTags.Base.PlanarConfiguration) == 2:
        raise ValueError("Pillow misreads 16-bit colour in separate planes; save it as a PNG")
    if image.mode in ("RGB", "RGBA") and image.tile and _raw_mode(image.tile[0])[-4:-1] == ";16":  # type: ignore[attr-defined]
        return (np.asarray(ImageOps.exif_transpose(image), np.float32) * 256 + _low_bytes(path)) / 257
    if image.mode[0] not in "IF":
        return None
    grey = np.asarray(ImageOps.exif_transpose(image), np.float32) / (257 if ";16" in image.mode else 1)
    if not np.isfinite(grey).all():
        raise ValueError("it holds NaN or infinity")
    return np.dstack([grey] * 3)


def _pixels(path: str, height: int, width: int, eight_bit: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the resized colours, laid on white, and the opacity if any pixel is transparent."""
    with _open(path) as image:
        image.draft(None, (4 * max(height, width),) * 2)  # A large JPEG decodes much faster at a fraction of its size.
        if eight_bit and image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(ImageOps.exif_transpose(image)) / 257).round().astype(np.uint8))
        if not eight_bit and (deep := _deep_pixels(path, image)) is not None:
            colours, alpha = deep[..., :3], deep[..., 3:]
            colours = 255 - (255 - colours) * (alpha / 255) if alpha.size and alpha.min() < 255 else colours
            layers = [Image.fromarray(np.ascontiguousarray(x)) for x in np.dstack([colours, alpha]).transpose(2, 0, 1)]
        elif (image := ImageOps.exif_transpose(image)).has_transparency_data:
            on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image := image.convert("RGBA"))
            layers = [on_white.convert("RGB"), image.getchannel("A")]
        else:
            layers = [image.convert("RGB")]
        pixels = np.dstack([np.asarray(layer.resize((width, height), Image.Resampling.BILINEAR)) for layer in layers])
    return pixels[..., :3], pixels[..., 3:] if pixels.shape[2] > 3 and pixels[..., 3].min() < 254.99 else None


def _as_channels(colours: np.ndarray, alpha: np.ndarray | None, channels: int) -> np.ndarray:
    """Arranges grey or RGB pixels as 1, 2, 3 or 4 channels: grey or RGB, then opacity if the count is even."""
    if channels < 3 and colours.shape[-1] == 3:
        is_grey = (colours == colours[..., :1]).all()
        grey = colours[..., :1] if is_grey else colours @ _LUMA
        colours = grey.round() if colours.dtype == np.uint8 and not is_grey else grey
    colours = np.broadcast_to(colours, (*colours.shape[:-1], 1 if channels < 3 else 3))
    if channels % 2:
        return colours
    opacity = np.full_like(colours[..., :1], 255) if alpha is None else alpha
    return np.concatenate([colours, opacity], -1)


def _decode(paths: Sequence[str], shape: Shape, eight_bit: bool, empty: Callable[..., np.ndarray]) -> np.ndarray:
    """Fills an array from `empty(shape, dtype)`, and moves to a wider one if a picture needs more channels or bits."""
    height, width, channels = (*shape, 1)[:3]

    def allocate(channels: int, dtype: np.dtype) -> np.ndarray:
        return empty((len(paths), height, width, channels), dtype)

    images, problems = allocate(channels, np.dtype(np.uint8)), []
    for row, path in enumerate(paths):
        try:
            colours, alpha = _pixels(path, height, width, eight_bit)
        except ValueError as error:
            problems.append(str(error))
            if len(problems) == _MOST_NAMED:
                break
            continue
        had = channels
        if len(shape) < 3:
            has_alpha = had % 2 == 0 or (alpha is not None and not eight_bit)
            channels = (3 if had > 2 or (colours != colours[..., :1]).any() else 1) + has_alpha
        if channels != had or colours.itemsize > images.itemsize:
            earlier, images = images[:row], allocate(channels, np.result_type(colours, images))
            for index, picture in enumerate(earlier):
                earlier_alpha = None if had % 2 else picture[..., -1:]
                images[index] = _as_channels(picture[..., : 1 if had < 3 else 3], earlier_alpha, channels)
        images[row] = _as_channels(colours, alpha, channels)
    if problems:
        raise ValueError("\n".join(problems))
    return images


def _described(shape: Shape) -> str:
    return f"{shape[0]:,} pictures of {'x'.join(map(str, shape[1:]))}"


def read(paths: Sequence[str], shape: Shape = (), eight_bit: bool = False) -> np.ndarray:
    """Reads pictures into `shape`, or else at their usual size and with the fewest channels that lose nothing."""

    def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
        memory.check(math.prod(shape) * dtype.itemsize, _described(shape), "Use fewer pictures, a smaller --size")
        return np.empty(shape, dtype)

    return _decode(paths, shape or _usual_size(paths), eight_bit, empty)


def read_or_map(paths: Sequence[str], shape: Shape, eight_bit: bool) -> np.ndarray:
    """As `read`, but many pictures are decoded once and memory-mapped."""
    shape = shape or _usual_size(paths)
    if not mapped.is_large(3 * (pixels := len(paths) * shape[0] * shape[1])):
        return read(paths, shape, eight_bit)
    # A run that resumes names the channels that its first reading found.
    first_reading = mapped.entry(paths, (shape[:2], eight_bit))
    if first_reading.exists() and shape[2:] in ((), (images := np.load(first_reading, mmap_mode="r")).shape[3:]):
        return images

    def write(target: Path) -> None:
        def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
            # Writing to a mapped file on a full disk would kill the process.
            mapped.check_disk(math.prod(shape) * dtype.itemsize, target.parent, _described(shape))
            return np.lib.format.open_memmap(target.with_name(f"{shape[3]}-{dtype}"), "w+", dtype, shape)

        Path(cast(Any, _decode(paths, shape, eight_bit, empty)).filename).replace(target)

    entry = mapped.entry(paths, (shape, eight_bit)) if shape[2:] else first_reading
    return np.load(mapped.convert_once(entry, pixels, _described((len(paths), *shape)), write), mmap_mode="r")
