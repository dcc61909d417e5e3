import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bamsprod_optax as bo
from tests.helpers import assert_close, assert_equal, normal, signs

X = np.array([-300, -1.5, -1, -0.25, -0.0, 0, 0.5, 1, 2, 300], np.float64)
U = np.clip(5 * X, -500, 500)
SLOPES = {
    "ste": (bo.ste_sign, np.abs(X) <= 1),
    "clip": (functools.partial(bo.ste_sign, clip=1.5), np.abs(X) <= 1.5),
    "no clip": (functools.partial(bo.ste_sign, clip=None), np.ones_like(X)),
    "approx": (bo.approx_sign, np.where(np.abs(X) <= 1, 2 - 2 * np.abs(X), 0)),
    "swish": (bo.swish_sign, 5 * (2 - U * np.tanh(U / 2)) / (1 + np.cosh(U))),
    **{
        f"IR-Net {t}": (functools.partial(bo.tanh_sign, sharpness=t), max(1 / t, 1) * t * (1 - np.tanh(t * X) ** 2))
        for t in (0.1, 10.0)
    },
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", SLOPES)
def test_values_and_slopes_in_both_modes(name, dtype):
    (sign, slope), x = SLOPES[name], jnp.asarray(X, dtype)

    @jax.jit
    def both(x):
        return *jax.jvp(sign, (x,), (jnp.ones_like(x),)), jax.vmap(jax.grad(sign))(x), sign(x * jnp.nan)

    with jax.numpy_dtype_promotion("strict"):
        value, forward, reverse, nan = both(x)
    assert value.dtype == forward.dtype == reverse.dtype == dtype
    assert_equal(value, signs(X))
    assert_close((forward, reverse), (slope, slope), 1e-5, 2 * float(jnp.finfo(dtype).eps))
    assert jnp.isnan(nan).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float8_e5m2])
def test_infinity_has_a_sign_and_no_slope(dtype):
    x = jnp.array([-np.inf, np.inf], dtype)
    for sign in (bo.ste_sign, bo.approx_sign, bo.swish_sign, bo.tanh_sign):
        assert_close(jax.jvp(sign, (x,), (jnp.ones_like(x),)), (np.array([-1, 1]), np.zeros(2)))


@pytest.mark.parametrize(("per_channel", "axes"), [(False, None), (True, (0, 1))])
def test_scaled_sign_and_ternary(per_channel, axes):
    w = normal(0, 3, 4, 5)
    alpha = np.abs(w).mean(axes, keepdims=True)
    ones = np.ones_like(w)
    scaled = jax.jvp(functools.partial(bo.scaled_sign, per_channel=per_channel), (w,), (ones,))
    assert_close(scaled, (alpha * signs(w), alpha * (np.abs(w) <= 1)))
    ternary = jax.jvp(functools.partial(bo.ternary, per_channel=per_channel), (w,), (ones,))
    assert_close(ternary, (alpha * np.clip(np.round(w / alpha), -1, 1), ones), 1e-4)


@pytest.mark.parametrize("quantizer", [bo.scaled_sign, bo.ternary])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_zero_kernels_stay_finite(quantizer, shape):
    w = jnp.zeros(shape)
    value, slope = jax.jvp(quantizer, (w,), (w + 1,))
    assert_equal(value, w)
    assert np.isfinite(slope).all()


def test_stochastic_sign_has_the_clipped_input_as_its_mean():
    x = np.tile(np.float32(X), (20_000, 1))
    value, slope = jax.jvp(lambda x: bo.stochastic_sign(x, jax.random.key(0)), (x,), (np.ones_like(x),))
    assert set(np.unique(value)) == {-1, 1}
    assert_close(value.mean(0), np.clip(X, -1, 1), 0.03)
    assert_equal(slope[0], np.abs(X) <= 1)


@pytest.mark.parametrize("sign", [bo.ste_sign, bo.swish_sign, bo.tanh_sign])
def test_option_out_of_range(sign):
    with pytest.raises(ValueError, match="must lie in"):
        sign(1.0, -1.0)
