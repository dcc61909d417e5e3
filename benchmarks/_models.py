"""The models that the speed benchmarks time, and their float counterparts."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import optax
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax import ste_sign
from bamsprod_optax.training._tasks.supervised.recipes import RECIPES, mlp

SHAPE = (28, 28, 1)
IMAGES = np.round(np.random.RandomState(0).normal(size=(256, *SHAPE)) * 8).astype(np.float32) / 8


def build(name: str) -> nnx.Sequential:
    """Untrained, from seed 0. Its vectors are moved off 0 and 1, so that no runtime can leave them out."""
    is_mlp, draw = name.startswith("mlp"), np.random.RandomState(0)
    builders = {"conv-48": functools.partial(RECIPES["conv"].build, width=48)}
    builders |= {"bireal": functools.partial(RECIPES["bireal"].build, head_norm=False)}  # The rivals have no such norm.
    builder = functools.partial(mlp, widths=(2048,) * 3) if is_mlp else builders.get(name) or RECIPES[name].build
    model = builder(SHAPE, 10, nnx.Rngs(0))
    if name == "mlp-sign":
        model.layers[1].input_quantizer = ste_sign
    params = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda p: p + (p.ndim == 1) * np.float32(draw.uniform(-0.2, 0.2, p.shape)), params))
    bnn.reestimate_batch_stats(model, IMAGES)
    model.eval()
    return model


def in_jax(model: nnx.Module) -> Callable[[jax.Array], jax.Array]:
    """Compiled. It passes a list of arrays, since flattening NNX's state would take longer than a small layer."""
    graph, state = nnx.split(model)
    leaves, structure = jax.tree.flatten(state)
    return functools.partial(jax.jit(lambda leaves, x: nnx.merge(graph, structure.unflatten(leaves))(x)), leaves)


def as_float(model: nnx.Sequential) -> nnx.Sequential:
    """The same shapes in Flax's own layers, with a ReLU for each sign."""
    layers, rngs = [], nnx.Rngs(0)
    for layer in nnx.clone(model).layers:
        if isinstance(layer, bnn.BinaryLinear | bnn.BinaryConv):
            layers += [jax.nn.relu] if layer.input_quantizer else []
            sizes = layer.in_features, layer.out_features
            if isinstance(layer, nnx.Conv):
                layer = nnx.Conv(*sizes, layer.kernel_size, layer.strides, use_bias=False, rngs=rngs)
            else:
                layer = nnx.Linear(*sizes, use_bias=False, rngs=rngs)
        layers.append(layer)
    return nnx.Sequential(*layers)


def classifier_loss(graph, params, stats, inputs, labels):
    """The cross-entropy and the new batch statistics, as the trainer's step takes them."""
    model = nnx.merge(graph, params, stats, copy=True)
    loss = optax.softmax_cross_entropy_with_integer_labels(model(inputs), labels).mean()
    return loss, nnx.state(model, nnx.Not(nnx.Param))
