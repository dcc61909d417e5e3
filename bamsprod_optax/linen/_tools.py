"""Packs, inspects, freezes and exports a Linen model.

Each function takes the model, its variables and sample inputs. Keyword arguments go to `model.apply`,
and must select evaluation mode, as `train=False` usually does.
"""

import functools
import itertools
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import optax
from flax import core
from flax import linen as nn
from flax.typing import VariableDict
from jax.typing import ArrayLike

from bamsprod_optax._deploy import export as exporting
from bamsprod_optax._deploy import frozen, loading
from bamsprod_optax._deploy.frozen import FrozenModel
from bamsprod_optax._model import batch_stats, weights
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import owner
from bamsprod_optax._optim.masks import BINARY_KERNEL
from bamsprod_optax._reports import diagnosis
from bamsprod_optax._reports.diagnosis import Diagnosis
from bamsprod_optax._reports.summary import Summary, summarize
from bamsprod_optax.linen._internals import check_model, open_model, with_arrays


def pack_weights(model: nn.Module, variables: VariableDict, *sample: Any, **kwargs: Any) -> VariableDict:
    """`variables` for the same `model.apply`, with each quantized kernel as a `PackedArray`.

    A kernel stays unpacked, with a warning, if the sample does not reach it or code outside its layer reads it.
    Save the result as any variables, or with `export`.

    Examples:
        >>> layer, x = BinaryDense(10), jnp.ones((1, 64))
        >>> packed = pack_weights(layer, layer.init(jax.random.key(0), x), x)
        >>> packed["params"]["binary_kernel"], layer.apply(packed, x).shape
        (PackedArray(float32[64, 10], sign, 80 bytes), (1, 10))
    """
    check_model(model, variables, sample)
    # The cache starts afresh, so that the sample may be a whole sequence or one token.
    uncached = {collection: value for collection, value in variables.items() if collection != "cache"}
    kwargs |= {"mutable": core.DenyList("params")}
    network, arrays, call = open_model(model, uncached, sample, kwargs)
    packed = weights.pack(network, arrays, call)
    jax.eval_shape(network.apply, packed, call)  # Better an error now than at the first call.
    if missed := [
        owner(name) for name in arrays if name.endswith(BINARY_KERNEL) and owner(name) not in network.kernels
    ]:
        warnings.warn(
            f"The sample does not reach {missed}, so they stay unpacked. Pack the result again with a call that does, "
            "such as another `method=`.",
            stacklevel=2,
        )
    return with_arrays(variables, packed)


def summary(model: nn.Module, variables: VariableDict, *sample: Any, **kwargs: Any) -> Summary:
    """As `bamsprod_optax.nnx.summary`.

    Examples:
        >>> layer, x = BinaryDense(10), jnp.ones((1, 64))
        >>> summary(layer, layer.init(jax.random.key(0), x), x).total.binary_macs
        640
    """
    return summarize(*open_model(model, variables, sample, kwargs))


def diagnose(
    model: nn.Module, variables: VariableDict, *sample: Any, opt_state: optax.OptState | None = None, **kwargs: Any
) -> Diagnosis:
    """As `bamsprod_optax.nnx.diagnose`."""
    return diagnosis.diagnose(*open_model(model, variables, sample, kwargs), opt_state)


def reestimate_batch_stats(
    model: nn.Module, variables: VariableDict, batches: ArrayLike | Iterable[Any], **kwargs: Any
) -> VariableDict:
    """As `bamsprod_optax.nnx.reestimate_batch_stats`, but returns the new variables."""
    rest = batch_stats.as_batches(batches)
    first = next(rest)
    network, arrays, _ = open_model(model, variables, first, kwargs)
    calls = (Call.of(batch, {}) for batch in itertools.chain([first], rest))
    return with_arrays(variables, batch_stats.reestimate(network, arrays, calls))


def freeze(model: nn.Module, variables: VariableDict, *sample: Any, **kwargs: Any) -> FrozenModel:
    """As `bamsprod_optax.nnx.freeze`. All of `kwargs`, arrays too, become the frozen model's defaults.

    Examples:
        >>> layer, x = BinaryDense(10, use_bias=False), jnp.ones((1, 64))
        >>> freeze(layer, layer.init(jax.random.key(0), x), x)
        FrozenModel(1 packed layers, 0 folded, 80 bytes)
    """
    return frozen.freeze(*open_model(model, variables, sample, kwargs))


def export(
    model: nn.Module,
    variables: VariableDict,
    path: str | os.PathLike[str],
    *sample: Any,
    metadata: Mapping[str, str] | None = None,
    check_outputs: bool = True,
    **kwargs: Any,
) -> None:
    """As `bamsprod_optax.nnx.export`."""
    exporting.export(path, functools.partial(open_model, model, variables, sample), kwargs, metadata, check_outputs)


def differing_outputs(
    model: nn.Module, variables: VariableDict, outputs: Any, *sample: Any, **kwargs: Any
) -> np.ndarray:
    """As `bamsprod_optax.nnx.differing_outputs`."""
    return exporting.differing_outputs(outputs, *open_model(model, variables, sample, kwargs))


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    variables: VariableDict,
    *sample: Any,
    check_outputs: bool = True,
    **kwargs: Any,
) -> FrozenModel:
    """As `bamsprod_optax.nnx.load`. `variables` may be `jax.eval_shape(model.init, key, *sample)`."""
    return loading.load(path, *open_model(model, variables, sample, kwargs), check_outputs)
