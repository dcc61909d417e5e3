"""The distillation loss, the trainer's augmentations, and the loop that uses both."""

import ast
import runpy
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special

import bamsprod_optax as bo
from bamsprod_optax.training import _augment, _loop
from tests.helpers import assert_close, normal

STUDENT, TEACHER = 3 * normal(0, 2, 2, 3, 5)
IMAGES = normal(1, 200, 9, 7, 2)


@pytest.mark.parametrize("temperature", [1, 4.0])
def test_the_loss_and_its_gradients(temperature):
    q, p = (special.softmax(np.float64(side) / temperature, -1) for side in (STUDENT, TEACHER))
    assert_close(bo.distillation_loss(STUDENT, TEACHER, temperature), temperature**2 * special.rel_entr(p, q).sum(-1))
    total = jax.jit(jax.grad(lambda *arguments: bo.distillation_loss(*arguments).sum(), (0, 1)))
    assert_close(total(STUDENT, TEACHER, temperature), (temperature * (q - p), 0 * p))


def test_masked_classes_and_half_precision():
    student, teacher = (jnp.asarray(side, jnp.bfloat16).at[..., 0].set(-jnp.inf) for side in (STUDENT, TEACHER))
    expected = bo.distillation_loss(np.float32(student[..., 1:]), np.float32(teacher[..., 1:]))
    assert_close(bo.distillation_loss(student, teacher), expected)
    assert np.isfinite(jax.grad(lambda x: bo.distillation_loss(x, teacher).sum())(np.float32(student))).all()


def test_bad_arguments():
    with pytest.raises(ValueError, match="not labels"):
        bo.distillation_loss(STUDENT, TEACHER.argmax(-1))
    with pytest.raises(ValueError, match="temperature"):
        bo.distillation_loss(STUDENT, TEACHER, 0)


def augmented(name):
    return np.asarray(jax.jit(_augment.chain((name,)))(jax.random.key(0), IMAGES))


def shifted(down, across):
    return np.pad(IMAGES, ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")[:, down : down + 9, across : across + 7]


@pytest.mark.parametrize(
    ("name", "forms"),
    [("flip", [IMAGES, IMAGES[:, :, ::-1]]), ("shift", [shifted(*place) for place in np.ndindex(3, 3)])],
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


def test_a_copy_of_the_loop_needs_only_public_names_and_follows_its_teacher(tmp_path):
    copy = Path(shutil.copy(_loop.__file__, tmp_path / "mine.py"))
    for node in ast.walk(ast.parse(copy.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert "._" not in ".".join([getattr(node, "module", ""), *(alias.name for alias in node.names)])
    loop, x, tx = runpy.run_path(str(copy)), normal(0, 64, 2), optax.adam(0.1)
    graph, state = loop["start"](nnx.Linear(2, 2, rngs=nnx.Rngs(0)), tx)
    # The labels are all 0, and the teacher must see the inputs as the student does.
    options = dict(teacher=jax.tree_util.Partial(jnp.multiply, np.float32(5)), augment=lambda key, x: -x)
    *_, (state, _) = loop["fit"](graph, state, tx, lambda step: (x, np.zeros(64, np.int32)), range(80), **options)
    assert np.mean(nnx.merge(graph, state.params)(x).argmax(1) == x.argmax(1)) > 0.9
