"""Multiply-adds, counted by hand, wherever a model hides its products."""

import jax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from bamsprod_optax import nnx as bnn
from tests.helpers import normal
from tests.models import Scanned, Wired

X = normal(0, 8, 8)
ONCE = 8 * 8 * 8


def macs(model, x):
    total = bnn.summary(model, x).total
    return total.binary_macs, total.real_macs


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda rngs: nnx.Einsum("ebd,edf->ebf", (3, 32, 5), rngs=rngs), 3 * 2 * 32 * 5),
        (lambda rngs: nnx.LinearGeneral((2, 32), (4, 5), axis=(1, 2), rngs=rngs), 3 * 64 * 20),
        (lambda rngs: nnx.ConvTranspose(32, 5, (3,), 2, rngs=rngs), 3 * 2 * 3 * 32 * 5),
    ],
)
def test_float_binary_and_packed_layers_count_alike(build, count):
    model, x = build(nnx.Rngs(0)), normal(0, 3, 2, 32)
    assert macs(model, x) == (0, count)
    assert macs(bnn.binarize(model), x) == macs(bnn.pack_weights(bnn.binarize(model)), x) == (count, 0)


def _sharded(layer, norm, x):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,), devices=jax.devices("cpu")[:4])
    return jax.shard_map(lambda layer, x: layer(x), mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"))(layer, x)


@pytest.mark.parametrize(
    ("wiring", "count"),
    [
        (lambda layer, norm, x: layer(layer(x)), 2 * ONCE),
        (lambda layer, norm, x: layer(x) @ x.T, ONCE),
        (lambda layer, norm, x: jax.vmap(lambda row: layer(row))(x), ONCE),
        (lambda layer, norm, x: jax.lax.cond(x[0, 0] > 0, lambda: layer(x), lambda: layer(layer(x))), 2 * ONCE),
        (lambda layer, norm, x: jax.lax.while_loop(lambda x: x[0, 0] > 99, lambda x: layer(x), x), None),
        (_sharded, ONCE),
    ],
    ids=["twice", "no weight", "vmap", "cond", "while", "shard_map"],
)
def test_control_flow(wiring, count):
    assert macs(Wired(wiring), X) == (count, 0)


@pytest.mark.slow
def test_a_scanned_stack():
    assert macs(Scanned(8), X) == (3 * ONCE, 0)
