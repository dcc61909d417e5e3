"""The distillation loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import bamsprod_optax as bo
from tests.helpers import assert_close, normal

STUDENT, TEACHER = 3 * normal(0, 2, 2, 3, 5)


@pytest.mark.parametrize("temperature", [1, 4.0])
def test_the_loss_and_its_gradients(temperature):
    q, p = (special.softmax(np.float64(side) / temperature, -1) for side in (STUDENT, TEACHER))
    assert_close(bo.distillation_loss(STUDENT, TEACHER, temperature), temperature**2 * special.rel_entr(p, q).sum(-1))
    total = jax.jit(jax.grad(lambda *arguments: bo.distillation_loss(*arguments).sum(), (0, 1)))
    assert_close(total(STUDENT, TEACHER, temperature), (temperature * (q - p), 0 * p))


@pytest.mark.slow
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
