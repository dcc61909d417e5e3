"""The trainer's augmentations."""

import jax
import numpy as np
import pytest

from bamsprod_optax.training._tasks.supervised import augment
from tests.helpers import assert_close, normal

IMAGES = normal(1, 200, 9, 7, 2)


def augmented(name):
    return np.asarray(jax.jit(augment.apply, static_argnums=0)((name,), jax.random.key(0), IMAGES))


def shifted(down, across, mode):
    return np.pad(IMAGES, ((0, 0), (1, 1), (1, 1), (0, 0)), mode)[:, down : down + 9, across : across + 7]


@pytest.mark.parametrize(
    ("name", "forms"),
    [
        ("flip", [IMAGES, IMAGES[:, :, ::-1]]),
        ("shift", [shifted(*place, "edge") for place in np.ndindex(3, 3)]),
        ("crop", [shifted(*place, "constant") for place in np.ndindex(3, 3)]),
    ],
)
def test_each_image_takes_one_form_and_every_form_occurs(name, forms):
    matches = (augmented(name) == np.array(forms)).all((2, 3, 4))
    assert (matches.sum(0) == 1).all() and matches.any(1).all()


def test_erasing_fills_one_rectangle():
    result = augmented("erase")
    erased = (result != IMAGES).all(-1)
    assert (erased == erased.any(2)[:, :, None] & erased.any(1)[:, None]).all()
    assert 0.08 < erased.mean() < 0.13 and erased.any(0).all()
    assert_close(result[erased], np.broadcast_to(IMAGES.mean((0, 1, 2)), (erased.sum(), 2)))
