"""Random changes to a batch of images (batch, height, width, channels), made on the device."""

import jax
import jax.numpy as jnp

ERASED = 0.36  # of each side


def flip(key: jax.Array, images: jax.Array) -> jax.Array:
    """Mirrors half of the images, left to right."""
    return jnp.where(jax.random.bernoulli(key, 0.5, (len(images), 1, 1, 1)), images[:, :, ::-1], images)


def _take_lines(images: jax.Array, axis: int, places: jax.Array) -> jax.Array:
    """Each image's rows (`axis` 0) or columns (1) at its own `places`, and zeros for a place outside it.

    It is a product with one-hot rows, because a TPU gathers slowly. At the highest precision it is exact.
    """
    chosen = jax.nn.one_hot(places, images.shape[1 + axis], dtype=images.dtype)
    return jnp.einsum(("bih,bhwc->biwc", "bjw,bhwc->bhjc")[axis], chosen, images, precision="highest")


def shift(key: jax.Array, images: jax.Array) -> jax.Array:
    """Moves half of the images by up to a 28th of each side, or one pixel. The edge is repeated."""
    choice, *keys = jax.random.split(key, 3)
    moved = jax.random.bernoulli(choice, 0.5, (len(images), 1))
    for axis, size in enumerate(images.shape[1:3]):
        most = max(round(size / 28), 1)
        places = jnp.arange(size)[None] + moved * jax.random.randint(keys[axis], moved.shape, -most, most + 1)
        images = _take_lines(images, axis, places.clip(0, size - 1))
    return images


def crop(key: jax.Array, images: jax.Array) -> jax.Array:
    """Pads each side with zeros by an eighth, and crops at random. On CIFAR that is He et al.'s four pixels."""
    shape = images.shape[1:]
    margins = [max(round(size / 8), 1) for size in shape[:2]]
    corners = jax.random.randint(key, (len(images), 2), 0, 2 * jnp.array([margins]) + 1)
    for axis, starts in enumerate(jnp.split(corners, 2, 1)):
        images = _take_lines(images, axis, starts + jnp.arange(shape[axis])[None] - margins[axis])
    return images


def erase(key: jax.Array, images: jax.Array) -> jax.Array:
    """Fills a rectangle with the batch's mean colour (Cutout, DeVries and Taylor, 2017)."""
    centres = jax.random.uniform(key, (2, len(images), 1))
    rows, columns = (
        jnp.abs((jnp.arange(size)[None] + 0.5) / size - centre) < ERASED / 2
        for size, centre in zip(images.shape[1:3], centres, strict=True)
    )
    return jnp.where((rows[:, :, None] & columns[:, None])[..., None], images.mean((0, 1, 2), keepdims=True), images)


AUGMENTATIONS = {"flip": flip, "shift": shift, "crop": crop, "erase": erase}


def apply(names: tuple[str, ...], key: jax.Array, images: jax.Array) -> jax.Array:
    """Applies the named augmentations in turn."""
    for index, name in enumerate(names):
        images = AUGMENTATIONS[name](jax.random.fold_in(key, index), images)
    return images
