"""Which leaves of a parameter tree are binary."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

BINARY_KERNEL = "binary_kernel"
_ADAPTER = re.compile(r"(?<![a-z])(lora|adapter)|LoRA|Lora|Adapter")

Mask = bool | Callable[[Any], Any] | Any


def _parts(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    # NNX wraps each array in a Variable for `init`, and strips the wrapper for `update`.
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[tuple[tuple[str, ...], Any]]:
    return [(_parts(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)]


def leaf_names(tree: Any) -> list[str]:
    """Each leaf's path, such as `block/conv/binary_kernel`, in flattening order."""
    return ["/".join(path) for path, _ in _flatten(tree)]


def by_name(tree: Any) -> dict[str, Any]:
    return dict(zip(leaf_names(tree), jax.tree.leaves(tree), strict=True))


def layer_name(leaf_name: str) -> str:
    return leaf_name.removesuffix(f"/{BINARY_KERNEL}")


def resolve(params: Any, mask: Mask, argument: str, kind: type = bool) -> Any:
    """Expands a bool, a prefix tree of bools or a function into one bool per leaf. Ints may be left out, for 0.

    Matching by path lets one mask serve a dict, a FrozenDict and NNX state.
    """
    leaves = _flatten(params)
    if not leaves:  # `optax.tree.map_params` probes `init` with a tree that has no leaves.
        return params
    # An Equinox mask is a module, so it is callable as well as a tree.
    if callable(mask) and not all(isinstance(flag, kind) for flag in jax.tree.leaves(mask)):
        mask = mask(params)
    flags = dict(_flatten(mask))
    for flag in flags.values():
        if not isinstance(flag.item() if isinstance(flag, np.generic) else flag, kind):
            raise TypeError(
                f"`{argument}` must hold Python {kind.__name__}s, but holds a {type(flag).__name__}. Under "
                f"`optax.inject_hyperparams`, pass `static_args={argument!r}`; under `jit`, close over the mask."
            )
    # `optax.masked` and `optax.partition` hide leaves that the mask may still name.
    every = _flatten(params, lambda node: node is None or isinstance(node, optax.MaskedNode))
    known = {path[:depth] for path, _ in every for depth in range(len(path) + 1)}
    cure = "Build it from the parameters, as in `jax.tree.map(lambda p: p.ndim > 1, params)`."
    if extra := sorted(flags.keys() - known):
        raise ValueError(f"`{argument}` names {'/'.join(extra[0])!r}, which the parameters lack. {cure}")

    def flag_of(path: tuple[str, ...]) -> int:
        for depth in range(len(path), -1, -1):
            if path[:depth] in flags:
                return kind(flags[path[:depth]])
        if kind is int:
            return 0
        raise ValueError(f"`{argument}` has no entry for the parameter {'/'.join(path)!r}. {cure}")

    return jax.tree.unflatten(jax.tree.structure(params), [flag_of(path) for path, _ in leaves])


def binary_mask(params: Any, binary: Mask = None) -> Any:
    """Shows which leaves count as binary.

    Args:
        params: A tree of parameters.
        binary: `None` marks each leaf whose path has a component named `binary_kernel`. Otherwise a
            bool, a tree of bools (a prefix will do) or a function from `params` to such a tree.

    Returns:
        A tree of bools, shaped like `params`.

    Examples:
        >>> binary_mask({"binary_kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)})
        {'bias': False, 'binary_kernel': True}
    """
    if isinstance(params, jax.Array) and params.ndim == 0 and params.dtype.kind == "i":
        raise TypeError(
            "`binary_mask` got a step count, not parameters: `optax.inject_hyperparams` takes every "
            "function for a schedule. Pass it `static_args='binary'`."
        )
    if binary is not None:
        return resolve(params, binary, "binary")
    return jax.tree.map_with_path(lambda path, _: BINARY_KERNEL in _parts(path), params)


def binary_flags(params: Any, binary: Mask) -> list[bool]:
    return jax.tree.leaves(binary_mask(params, binary))


def learned_scales(params: Any) -> Any:
    """Marks the logarithms of the scales that kernel quantizers learn."""
    return jax.tree.map_with_path(lambda path, _: _parts(path)[-2:] == ("kernel_quantizer", "log_scale"), params)


def _is_part_of_a_model(params: Any) -> bool:
    """Whether `optax.masked` or `optax.partition` hides other parameters, or these include an adapter's."""
    leaves = _flatten(params, lambda node: isinstance(node, optax.MaskedNode))
    return any(isinstance(leaf, optax.MaskedNode) or _ADAPTER.search("/".join(path)) for path, leaf in leaves)


def warn_if_none(params: Any, flags: list[bool]) -> None:
    if flags and not any(flags) and not _is_part_of_a_model(params):
        warnings.warn(
            "No parameter is marked binary, so all are trained as real ones. Unless the binary layers are frozen, use "
            "the library's layers, name the kernels `binary_kernel` or pass `binary=`.",
            stacklevel=1,  # One place, so that the transformations of a chain warn once between them.
        )


def warn_if_mangled(flags: list[bool], binary: Mask, injected: bool) -> None:
    """`inject_hyperparams` calls a mask function on the step count, which can leave a bare bool."""
    if injected and isinstance(binary, bool) and len(flags) > 1:
        warnings.warn(
            f"`binary` arrived as {binary} for every parameter. If you passed a function, "
            "`optax.inject_hyperparams` took it for a schedule: give it `static_args='binary'`.",
            stacklevel=3,
        )


def check_binary_leaves(params: Any, binary: Mask) -> None:
    """Warns if there are none, and refuses half precision."""
    warn_if_none(params, flags := binary_flags(params, binary))
    for name, leaf, flag in zip(leaf_names(params), jax.tree.leaves(params), flags, strict=True):
        dtype = jax.numpy.result_type(leaf)
        if flag and (dtype.kind != "f" or dtype.itemsize < 4):
            raise TypeError(
                f"The latent weights {name!r} are {dtype}, in which small steps round away. Keep them in "
                "float32 (`param_dtype=jnp.float32`); the layer can still compute in `dtype=jnp.bfloat16`."
            )
