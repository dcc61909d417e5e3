"""Picture files, as bytes of one size and mode."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps

from bamsprod_optax.training._data import memory
from bamsprod_optax.training._data.examples import Shape

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
LONGEST_SIDE = 64  # unless `--size` says otherwise
_FORMATS = "PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF"  # Whatever its suffix, no file reaches another decoder.
_SURVEYED = 1000

Result = TypeVar("Result")


def _opened(path: Path, read: Callable[[Image.Image], Result]) -> Result:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            return read(image)
    except Exception as error:  # Pillow's decoders raise errors of many unrelated types.
        raise ValueError(f"{path} cannot be read as a picture ({error}). Replace or remove it.") from error


def _upright_size(image: Image.Image) -> tuple[int, int]:
    turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if turned else image.size[::-1]


def _usual_size(paths: Sequence[Path]) -> Shape:
    sizes = [_opened(path, _upright_size) for path in paths[:: -(-len(paths) // _SURVEYED)]]
    usual = [statistics.median_low(sides) for sides in zip(*sizes, strict=True)]
    return tuple(max(round(side * min(LONGEST_SIDE / max(usual), 1)), 1) for side in usual)


def _pixels(image: Image.Image, shape: Shape) -> np.ndarray:
    image.draft(None, (4 * max(shape[:2]),) * 2)  # A large JPEG decodes much faster at a fraction of its size.
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip it.
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no standard range")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if shape[2] == 1 else "RGB").resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)


def read(paths: Sequence[Path], shape: Shape = ()) -> np.ndarray:
    """What `shape` leaves open is chosen: the usual size, and one channel if no picture has colour."""
    height, width, channels = (*(shape or _usual_size(paths)), 3)[:3]
    if channels not in (1, 3):
        raise ValueError(f"The model takes {channels} channels, which picture files do not have. Pass an .npz file.")
    cure = "Use fewer pictures, a smaller --size"
    memory.check(len(paths) * height * width * channels, f"{len(paths):,} pictures of {height}x{width}", cure)
    images, problems, grey = np.empty((len(paths), height, width, channels), np.uint8), [], len(shape) < 3
    for row, path in enumerate(paths):
        try:
            images[row] = _opened(path, lambda image: _pixels(image, images.shape[1:]))
        except ValueError as error:
            problems.append(str(error))
            if len(problems) == 10:
                break
        grey = grey and bool((images[row] == images[row, ..., :1]).all())
    if problems:
        raise ValueError("\n".join(problems))
    return images[..., :1].copy() if grey else images
