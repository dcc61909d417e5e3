"""Between a float model's `kernel` and a binary model's `binary_kernel`: rules that go by name, and checkpoints."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from bamsprod_optax._model.network import flatten, owner
from bamsprod_optax._optim.masks import BINARY_KERNEL, leaf_names
from bamsprod_optax._quant.packed import is_packed
from bamsprod_optax._quant.sharding import placement

Tree = TypeVar("Tree")

_OF_A_QUANTIZER = re.compile(r"(^|/)(kernel|input)_quantizer/")


def _renamed(tree: Any, old: str, new: str, layers: set[str]) -> Any:
    """`tree` with the key `old` as `new`, in the mappings at the paths `layers`."""

    def holds_key(node: object) -> bool:
        return isinstance(node, Mapping) and old in node

    def rename(node: Any, path: jax.tree_util.KeyPath) -> Any:
        if not holds_key(node):
            return jax.tree.map_with_path(
                lambda rest, leaf: rename(leaf, (*path, *rest)) if holds_key(leaf) else leaf, node, is_leaf=holds_key
            )
        name = new if jax.tree_util.keystr(path, simple=True, separator="/") in layers else old
        items = ((key, rename(value, (*path, jax.tree_util.DictKey(key)))) for key, value in node.items())
        return type(node)({name if key == old else key: value for key, value in items})

    return rename(tree, ())


def with_float_names(rule: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Makes a function that goes by a float model's names work on the binary model.

    Args:
        rule: From a tree of parameters to a tree of the same structure, or a prefix of it: a weight-decay mask, the
            labels for `optax.partition`, or shardings. It sees each `binary_kernel` as `kernel`.

    Returns:
        The same function for the binary model's tree, which may also be variables or an optimizer's state.

    Examples:
        >>> kernels = lambda params: {name: name == "kernel" for name in params}
        >>> with_float_names(kernels)({"binary_kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)})
        {'binary_kernel': True, 'bias': False}
    """

    def renaming_rule(tree: Any) -> Any:
        layers = {owner(name) for name in flatten(tree)[0] if name.split("/")[-1] == BINARY_KERNEL}
        names = leaf_names(as_float := _renamed(tree, BINARY_KERNEL, "kernel", layers))
        if len(names) != len(leaf_names(tree)) or any(BINARY_KERNEL in name.split("/") for name in names):
            raise TypeError(
                "`with_float_names` renames the keys of dicts and of NNX state, in layers that have no `kernel` too. "
                "For an NNX module, pass `nnx.state(model, nnx.Param)`."
            )
        return _renamed(rule(as_float), "kernel", BINARY_KERNEL, layers)

    return renaming_rule


def _by_float_name(tree: Any) -> dict[str, Any]:
    """The arrays in flattening order. A checkpoint holds a box of Flax's as a dict with the key `value`."""
    arrays = flatten(tree)[0]
    unboxed = (re.sub(r"(/value)+$", "", name) for name in arrays)
    renamed = dict(
        zip((re.sub(rf"\b{BINARY_KERNEL}$", "kernel", name) for name in unboxed), arrays.values(), strict=True)
    )
    if len(renamed) < len(arrays):
        raise ValueError("A layer has both a `kernel` and a `binary_kernel`, so its weights have no one place.")
    return renamed


def _like(name: str, value: Any, target: Any) -> Any:
    if is_packed(target):
        raise TypeError(f"The target's {name!r} is packed. Transfer to the latent model, and then pack that.")
    if jnp.shape(value) != jnp.shape(target):
        raise ValueError(
            f"{name!r} is {jnp.shape(value)} in the source, but {jnp.shape(target)} in the target. "
            "Build both models with the same sizes."
        )
    value = value.unpack() if is_packed(value) else value
    sharding = placement(target)
    is_split = sharding is not None and isinstance(sharding.mesh, jax.sharding.Mesh)
    # A copy, so that training may donate one model's arrays and leave the other's.
    return jnp.array(jax.device_put(value, sharding) if is_split else value, jnp.result_type(target))


def transfer_weights(source: Any, target: Tree) -> Tree:
    """Puts a float model's weights into the binary model's tree, or the reverse.

    A `kernel` meets a `binary_kernel`, and all else is matched by name. The variables of quantizers may be on one
    side alone. A packed kernel gives its quantized values, and a latent one its latent weights.

    Args:
        source: Linen variables, NNX state, or a checkpoint of either as Orbax restores it with no target.
        target: The other model's variables or state. They may be abstract.

    Returns:
        A tree with the structure, dtypes and shardings of `target`.

    Examples:
        >>> transfer_weights({"kernel": jnp.ones(2, jnp.bfloat16)}, {"binary_kernel": jnp.zeros(2)})
        {'binary_kernel': Array([1., 1.], dtype=float32)}
    """
    values, targets = _by_float_name(source), _by_float_name(target)
    for side, own, other in (("source", values, targets), ("target", targets, values)):
        if alone := [name for name in own if name not in other and not _OF_A_QUANTIZER.search(name)]:
            raise ValueError(
                f"Only the {side} has {alone[0]!r} ({len(alone)} such arrays). Pass the same kinds of variables on "
                "both sides, of two models that differ only in their binary layers."
            )
    for name in targets.keys() - values.keys():
        if name.endswith("/log_scale") or isinstance(targets[name], jax.ShapeDtypeStruct):
            raise ValueError(
                f"The source has no values for the quantizer {owner(name)!r}, and the target's would not fit the new "
                "kernel. Load the checkpoint into the float model, and then `binarize` that."
            )
    leaves = [_like(name, values.get(name, like), like) for name, like in targets.items()]
    return jax.tree.unflatten(flatten(target)[1], leaves)
