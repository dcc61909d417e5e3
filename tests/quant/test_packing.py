import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bamsprod_optax as bo
from tests.helpers import assert_equal, normal, signs


@pytest.mark.parametrize("length", [0, 1, 31, 32, 33, 100])
@pytest.mark.parametrize("axis", [0, -1])
def test_words_are_numpys_little_endian_bits(length, axis):
    x = signs(normal(length, 3, length))
    expected = np.packbits(np.pad(x > 0, [(0, 0), (0, -length % 32)]), -1, "little").view("<u4")
    x, expected = np.moveaxis(x, -1, axis), np.moveaxis(expected, -1, axis)
    words = jax.jit(bo.pack, static_argnums=1)(x, axis)
    assert words.dtype == jnp.uint32
    assert_equal(words, expected)
    assert_equal(jax.jit(bo.unpack, static_argnums=(1, 2, 3))(words, length, axis, jnp.int8), x)


@pytest.mark.parametrize("values", [[1, 0], [0.5], [np.nan], [True]])
def test_pack_refuses_other_values(values):
    with pytest.raises(ValueError, match="only -1 and"):
        bo.pack(np.array(values))


def test_unpack_refuses_what_cannot_be_right():
    words = jnp.zeros(2, jnp.uint32)
    with pytest.raises(ValueError, match="2 words cannot hold 32"):
        bo.unpack(words, 32)
    with pytest.raises(TypeError, match="uint32"):
        bo.unpack(words.astype(float), 64)
    with pytest.raises(TypeError, match="cannot hold -1"):
        bo.unpack(words, 64, dtype=jnp.uint8)
