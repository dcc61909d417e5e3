"""Picture files, as bytes of one size and mode."""

import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps

from bamsprod_optax.training._data import memory
from bamsprod_optax.training._data.examples import Shape

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
LONGEST_SIDE = 64  # unless `--size` says otherwise
_FORMATS = "PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF"  # Whatever its suffix, no file reaches another decoder.
_SURVEYED, _MOST_NAMED = 1000, 10

Result = TypeVar("Result")


def _opened(path: str, read: Callable[[Image.Image], Result]) -> Result:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            return read(image)
    except Exception as error:  # Pillow's decoders raise errors of many unrelated types.
        raise ValueError(f"{path} cannot be read as a picture ({error}). Replace or remove it.") from error


def _upright_size(image: Image.Image) -> tuple[int, int]:
    turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if turned else image.size[::-1]


def _usual_size(paths: Sequence[str]) -> Shape:
    sizes = [_opened(path, _upright_size) for path in paths[:: -(-len(paths) // _SURVEYED)]]
    usual = [statistics.median_low(sides) for sides in zip(*sizes, strict=True)]
    return tuple(max(round(side * min(LONGEST_SIDE / max(usual), 1)), 1) for side in usual)


def _resized(image: Image.Image, height: int, width: int) -> Image.Image:
    image.draft(None, (4 * max(height, width),) * 2)  # A large JPEG decodes much faster at a fraction of its size.
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip it.
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no standard range")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)


def read(paths: Sequence[str], shape: Shape = ()) -> np.ndarray:
    """What `shape` leaves open is chosen: the usual size, and one channel if no picture has colour."""
    height, width, channels = (*(shape or _usual_size(paths)), 1)[:3]
    if channels not in (1, 3):
        raise ValueError(f"The model takes {channels} channels, which picture files do not have. Pass an .npz file.")

    def room(channels: int) -> np.ndarray:
        what, cure = f"{len(paths):,} pictures of {height}x{width}x{channels}", "Use fewer pictures, a smaller --size"
        memory.check(len(paths) * height * width * channels, what, cure)
        return np.empty((len(paths), height, width, channels), np.uint8)

    images, problems = room(channels), []
    for row, path in enumerate(paths):
        try:
            image = _opened(path, lambda image: _resized(image, height, width))
        except ValueError as error:
            problems.append(str(error))
            if len(problems) == _MOST_NAMED:
                break
            continue
        pixels = np.asarray(image)
        if len(shape) < 3 and channels == 1 and (pixels != pixels[..., :1]).any():
            earlier, images, channels = images[:row], room(3), 3
            images[:row] = earlier
        images[row] = pixels if channels == 3 else np.asarray(image.convert("L"))[..., None]
    if problems:
        raise ValueError("\n".join(problems))
    return images
