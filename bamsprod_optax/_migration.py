"""Opens what earlier releases stored: their optimizer states, and the module names in their pickles."""

import collections
import importlib
import sys
import types
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bamsprod_optax._optim import layers, masks
from bamsprod_optax._optim.finder import FindLearningRateState
from bamsprod_optax._optim.rates import width_factor


class NormalizeGradientsState(NamedTuple):
    """The first state in `auto_bamsprod` of format 3. Its moments were of gradients divided by `exp(log_size)`."""

    log_size: jax.Array
    nonzero_steps: jax.Array


class ScaleByBinaryMuonState(NamedTuple):
    """The first state in `auto_muon`, of formats 2 and 3."""

    step: jax.Array
    mu: optax.Updates
    nu: optax.Updates  # zero for a binary matrix
    binary: jax.Array


_HOMES = {
    "_band": ["_optim.band"],
    "_bop": ["_optim.bop"],
    "_diagnosis": ["_reports.diagnosis"],
    "_masks": ["_optim.masks"],
    "_metrics": ["_optim.metrics"],
    "_optim.muon": ["_migration"],
    "_optim.normalization": ["_migration"],
    "_optimizers": ["_optim.bamsprod"],
    "_packing": ["_quant.bits"],
    "_quantizers": ["_quant.quantizers", "_quant.encoding"],
    "_summary": ["_reports.summary"],
    "_transforms": ["_optim.transforms", "_optim.projection"],
}
_RENAMED = {"Row": "SummaryRow"}


class _Moved(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        for home in _HOMES[self.__name__.partition(".")[2]]:
            module = importlib.import_module(f"{__package__}.{home}")
            if not name.startswith("__") and hasattr(module, _RENAMED.get(name, name)):
                return getattr(module, _RENAMED.get(name, name))
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


sys.modules.update({f"{__package__}.{old}": _Moved(f"{__package__}.{old}") for old in _HOMES})

_Key = tuple[str, ...]
# What a state keeps for each layer, which starts afresh if `stacked=` has changed.
_PER_LAYER = {"binary", "level", "error", "closure", "lower", "upper", "burst", "rate", "size"}
_PER_LAYER |= {"step_size", "origin", "gradient_sum"}
_ADDED = {*FindLearningRateState._fields, "size", "burst", "ended"}
_CURE = "Pass the optimizer's state alone, and `init` of the same chain on the same parameters."


def _paths(tree: Any) -> list[tuple[_Key, list[int]]]:
    """Each leaf's names, and its indices. Leaves are matched by name, since the chain's order has changed."""
    paths = [name.replace("/", ".").split(".") for name in masks.leaf_names(tree)]
    names = [tuple(x for x in path if not x.isdecimal() and x not in ("inner_state", "value")) for path in paths]
    return list(zip(names, ([int(x) for x in path if x.isdecimal()] for path in paths), strict=True))


def _by_name(tree: Any) -> dict[_Key, list]:
    found = collections.defaultdict(list)
    for (key, _), leaf in sorted(zip(_paths(tree), jax.tree.leaves(tree), strict=True), key=lambda pair: pair[0]):
        found[key].append(np.asarray(leaf))
    return found


def _filled(like: Any, stored: dict[_Key, list]) -> Any:
    """`like`, with the stored arrays of the same names. It takes them out of `stored`."""
    paths, leaves = _paths(like), jax.tree.leaves(like)
    for index in sorted(range(len(paths)), key=paths.__getitem__):
        key, fresh = paths[index][0], leaves[index]
        value, field = stored[key].pop(0) if stored[key] else None, "".join(key[-1:])
        if value is not None and value.shape == fresh.shape:
            leaves[index] = value.astype(fresh.dtype)
        elif fresh.ndim > 1 or field not in (_ADDED if value is None else _PER_LAYER):
            raise ValueError(f"The stored state has no {'/'.join(key)!r} of shape {fresh.shape}. {_CURE}")
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _complete_muon(stored: dict[_Key, list], prefix: _Key) -> None:
    """Gives the state of `auto_muon` the fields that it lacks."""
    for key in [key for key in stored if key[: len(prefix) + 1] == (*prefix, "nu")]:
        mu, nu, nu_max = ((*prefix, field, *key[len(prefix) + 1 :]) for field in ("mu", "nu", "nu_max"))
        # A binary matrix had none. Under noise, its momentum of 0.75 had a seventh of the gradient's mean square.
        stored[nu] = [v if v.any() else v + 7 * np.mean(m * m) for m, v in zip(stored[mu], stored[nu], strict=True)]
        stored[nu_max] = list(stored[nu])
    (step,) = stored[*prefix, "step"]
    stored[*prefix, "step"].append(step)  # for `orthogonalize`
    stored[*prefix, "factor"].append(np.float32(1))  # Its schedule kept none, and 0 would start a warm-up.
    for field in ("mu_correction", "nu_correction"):
        stored[*prefix, field].append(np.float32(step > 0))


def _rescale_moments(mu: jax.Array, nu: jax.Array, nu_max: jax.Array, size: jax.Array) -> layers.Results:
    return [(x * size**power).astype(x.dtype) for x, power in ((mu, 1), (nu, 2), (nu_max, 2))], ()


def _split_rate(is_binary: bool, like: jax.Array, rate: jax.Array, binary_rate: float) -> layers.Results:
    """A layer's rate with the factor for its width, and the size that keeps its bound, which was 3 sizes and is 2."""
    return (), [rate * width_factor(like), 1.5 * rate / binary_rate] if is_binary else [rate, 0 * rate]


def _continued(state: tuple, log_size: Any, binary: masks.Mask, stacked: layers.Stacked) -> tuple:
    """The state of `auto_bamsprod`, filled from an earlier rule, made to go on at that rule's rates and bounds."""
    finder, schedule, projection, *average = state
    moments, *between, rates = finder.inner_state
    flags, stacks = layers.of(moments.mu, binary, stacked)
    leaves = [jax.tree.leaves(tree) for tree in (moments.mu, moments.nu, moments.nu_max)]
    if log_size is not None:
        leaves = layers.map_layers(_rescale_moments, stacks, leaves, [np.exp(log_size)])[0]
    mu, nu, nu_max = (jax.tree.unflatten(jax.tree.structure(moments.mu), part) for part in leaves)
    binary_rate, options = 0.125 if log_size is None else 0.14, list(zip(flags))
    rate, size = layers.map_layers(_split_rate, stacks, leaves[:1], [rates.rate[...]], [binary_rate], options)[1]

    def holding(old: Any, new: Any) -> Any:  # NNX wraps each array in a variable.
        return jax.tree.map(lambda _: new, old)

    moments, rates = moments._replace(mu=mu, nu=nu, nu_max=nu_max), rates._replace(rate=holding(rates.rate, rate))
    finder = finder._replace(inner_state=(moments, *between, rates), estimate=holding(finder.estimate, np.float32(1)))
    return finder, schedule, projection._replace(size=holding(projection.size, size)), *average


def migrate_state(
    stored: Any, like: optax.OptState, *, binary: masks.Mask = None, stacked: layers.Stacked = None
) -> optax.OptState:
    """Converts an optimizer's state from any earlier release.

    A run of the earlier `auto_bamsprod` or of `auto_muon` goes on under today's rule, with its moments, its step count,
    its average and its rates. The factor that the finder would find is then 1.

    Args:
        stored: The state as unpickled, or in the structure in which Orbax stored it.
        like: `tx.init(params)` for the optimizer to go on with. It gives the structure, the dtypes and the shardings.
        binary: As given to that optimizer.
        stacked: As given to that optimizer.

    Examples:
        >>> tx, params = bamsprod(0.1), {"binary_kernel": jnp.ones(2)}
        >>> stored = jax.device_get(tx.update(params, tx.init(params), params)[1])
        >>> print(optax.tree.get(migrate_state(stored, tx.init(params)), "count"))
        1
    """
    arrays, wanted = _by_name(stored), {key for key, _ in _paths(like)}
    earlier: dict[_Key, Any] = {}  # Where an earlier rule stood, with its `log_size` if it had one.
    for *names, field in [key for key in arrays if key and key not in wanted]:
        if field == "log_size":
            earlier[*names,] = arrays.pop((*names, field))[0]
            del arrays[*names, "nonzero_steps"]
        elif field == "binary" and (*names, "estimate") in wanted:
            earlier[*names,] = None
            del arrays[*names, field]
            _complete_muon(arrays, tuple(names))
    state = _filled(like, arrays)
    if unused := [key for key, values in arrays.items() if values]:
        raise ValueError(f"The stored state holds {'/'.join(unused[0])!r}, which this optimizer lacks. {_CURE}")

    def is_auto(node: Any) -> bool:
        return type(node) is tuple and any(isinstance(part, FindLearningRateState) for part in node)

    def convert(path: Any, node: Any) -> Any:
        names = _paths({jax.tree_util.keystr(path, simple=True, separator="/") or "0": 0})[0][0]
        return _continued(node, earlier[names], binary, stacked) if is_auto(node) and names in earlier else node

    state = jax.tree.map_with_path(convert, state, is_leaf=is_auto)
    return jax.tree.map(lambda x, fresh: _placed(np.asarray(x, fresh.dtype), fresh), state, like)


def _placed(array: np.ndarray, like: jax.Array) -> jax.Array:
    """Places an array as `like` is placed. Each process takes its own part."""
    if not getattr(like, "committed", False):
        return jnp.array(array)
    return jax.make_array_from_callback(array.shape, like.sharding, lambda index: np.array(array[index]))
