"""Packs, inspects, freezes and exports an NNX model.

Each function runs a copy of the model in evaluation mode, and passes it `sample` and `kwargs`.
"""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import optax
from flax import nnx
from jax.typing import ArrayLike

from bamsprod_optax._deploy import export as exporting
from bamsprod_optax._deploy import frozen, loading
from bamsprod_optax._deploy.frozen import FrozenModel
from bamsprod_optax._model import batch_stats, weights
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import owner
from bamsprod_optax._reports import diagnosis
from bamsprod_optax._reports.diagnosis import Diagnosis
from bamsprod_optax._reports.summary import Summary, summarize
from bamsprod_optax.nnx._internals import modules, open_model, with_arrays

Model = TypeVar("Model", bound=nnx.Module)


def pack_weights(model: Model, *sample: Any, **kwargs: Any) -> Model:
    """A copy of `model`, of the same class and in the same mode, whose quantized kernels are `PackedArray`s.

    Its other methods, keywords, caches and transforms work as before. Save it as any NNX model, or with `export`.

    Args:
        model: The trained model. It is not changed.
        *sample: Optional inputs. With them, a kernel that code outside its layer reads stays unpacked.
        **kwargs: The model's keywords for that call.

    Examples:
        >>> layer, x = BinaryLinear(64, 10, rngs=nnx.Rngs(0)), jnp.ones((1, 64))
        >>> packed = pack_weights(layer)
        >>> packed.kernel[...], bool((packed(x) == layer(x)).all())
        (PackedArray(float32[64, 10], sign, 80 bytes), True)
    """
    return with_arrays(model, weights.pack(*open_model(model, sample, kwargs)))


def summary(model: nnx.Module, *sample: Any, **kwargs: Any) -> Summary:
    """Per layer: 1-bit and real parameters, 1-bit and real multiply-adds, and bytes in the saved file.

    A multiply-add is 1-bit when both operands are. Those of every product with a weight are counted.
    Ternary weights count as 1-bit parameters, and take 2 bits in the file.

    Args:
        model: The model.
        *sample: Its inputs, usually a batch of one. Without them no multiply-adds are counted, and
            the size is that of `freeze` without a sample.
        **kwargs: The model's keywords.

    Returns:
        A table that prints in a terminal or a notebook. Its `rows` and `total` hold the numbers.

    Examples:
        >>> summary(BinaryLinear(64, 10, rngs=nnx.Rngs(0)), jnp.ones((1, 64)))
        layer    1-bit params  real params  1-bit MACs  real MACs  packed bytes
        -------  ------------  -----------  ----------  ---------  ------------
        (model)           640           10         640          0           120
        -------  ------------  -----------  ----------  ---------  ------------
        total             640           10         640          0           120
    """
    return summarize(*open_model(model, sample, kwargs))


def diagnose(
    model: nnx.Module, *sample: Any, opt_state: optax.OptState | nnx.Optimizer | None = None, **kwargs: Any
) -> Diagnosis:
    """Says what is wrong with a binary network, in which layer, and what to change.

    Args:
        model: The model.
        *sample: A shuffled batch of at least 32 training inputs. A few hundred are better.
        opt_state: The optimizer's state, or the `nnx.Optimizer`. Flips are checked if it includes `track_flips`.
        **kwargs: The model's keywords.

    Returns:
        A list of findings, each with a `kind`, a `layer` and a `message`. It prints as sentences.

    Examples:
        >>> pixels = jax.random.uniform(jax.random.key(0), (64, 8))
        >>> [finding.kind for finding in diagnose(BinaryLinear(8, 4, rngs=nnx.Rngs(0)), pixels)]
        ['constant_sign']
    """
    return diagnosis.diagnose(*open_model(model, sample, kwargs), getattr(opt_state, "opt_state", opt_state))


def reestimate_batch_stats(model: nnx.Module, batches: ArrayLike | Iterable[Any], **kwargs: Any) -> None:
    """Replaces, in place, each batch norm's running statistics with those of the current weights.

    A norm that is called more than once gets the statistics of all its inputs together.

    Args:
        model: The model.
        batches: An array of shuffled training inputs, or an iterable of such arrays. For a model with
            several inputs, each item is a tuple of them.
        **kwargs: The model's keywords, the same for every batch.

    Examples:
        >>> norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        >>> reestimate_batch_stats(norm, [jnp.array([[0.0], [2.0]]), jnp.array([[4.0], [6.0]])])
        >>> print(norm.mean[...], norm.var[...])
        [3.] [5.]
    """
    (network, arrays, _), found = open_model(model, (), kwargs), modules(model)
    inputs = {name: value for name, value in kwargs.items() if name not in network.keywords}
    calls = (Call.of(batch, inputs) for batch in batch_stats.as_batches(batches))
    for name, value in batch_stats.reestimate(network, arrays, calls).items():
        getattr(found[owner(name)], name.rpartition("/")[2])[...] = value


def freeze(model: nnx.Module, *sample: Any, **kwargs: Any) -> FrozenModel:
    """A compiled function of the packed model in evaluation mode. It refuses a model that keeps state.

    Args:
        model: The trained model. It is not changed.
        *sample: Inputs of the usual shape. With them, a batch norm between a binary layer and a sign
            folds into one integer threshold per channel.
        **kwargs: The model's keywords. Settings such as `train=False` become the frozen model's defaults.
            Arrays are part of the sample.

    Examples:
        >>> layer, x = BinaryLinear(64, 10, use_bias=False, rngs=nnx.Rngs(0)), jnp.ones((1, 64))
        >>> frozen = freeze(layer)
        >>> frozen, bool((frozen(x) == layer(x)).all())
        (FrozenModel(1 packed layers, 0 folded, 80 bytes), True)
    """
    return frozen.freeze(*open_model(model, sample, kwargs))


def export(
    model: nnx.Module,
    path: str | os.PathLike[str],
    *sample: Any,
    metadata: Mapping[str, str] | None = None,
    check_outputs: bool = True,
    **kwargs: Any,
) -> None:
    """Freezes `model` into a file, and keeps the file only if it agrees with `model` on `sample`.

    Args:
        model: The trained or packed model.
        path: Its suffix picks the format: `.safetensors` for `load`, or `.c`, `.onnx` or `.stablehlo`, which
            run without this library at any batch size. A `.c` file comes with a `.h` file.
        *sample: A batch of real inputs.
        metadata: Strings to store in the file, by name.
        check_outputs: `False` keeps the file without running it, as when there is no C compiler.
        **kwargs: As for `freeze`. With a `.c` file, `class_names` is a list of names for the header.
    """
    exporting.export(path, functools.partial(open_model, model, sample), kwargs, metadata, check_outputs)


def differing_outputs(model: nnx.Module, outputs: Any, *sample: Any, **kwargs: Any) -> np.ndarray:
    """For each example, whether `outputs` differ from the model's by more than rounding explains.

    It is the check that `export` makes, for outputs from elsewhere: another device, or an earlier version of the code.

    Examples:
        >>> layer, x = BinaryLinear(64, 10, rngs=nnx.Rngs(0)), jnp.ones((2, 64))
        >>> differing_outputs(layer, layer(x).at[1].add(0.1), x).tolist()
        [False, True]
    """
    return exporting.differing_outputs(outputs, *open_model(model, sample, kwargs))


def load(
    path: str | os.PathLike[str], model: nnx.Module, *sample: Any, check_outputs: bool = True, **kwargs: Any
) -> FrozenModel:
    """Reads a `.safetensors` file that `export` or `FrozenModel.save` wrote.

    It refuses a model whose layers differ, or whose outputs on a synthetic batch are not those in the file.

    Args:
        path: The file.
        model: A model of the same design. Its weights are not read, so `nnx.eval_shape` can build it.
        *sample: Needed only if the inputs are pytrees of your own classes, which the file cannot describe.
        check_outputs: `False` compares only the layers, and saves one compilation.
        **kwargs: As for `freeze`. The file remembers settings that are plain values, such as `train=False`.
    """
    return loading.load(path, *open_model(model, sample, kwargs), check_outputs)
