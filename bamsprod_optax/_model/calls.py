"""A model's arguments, split into arrays to trace and constants such as `train=False`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """A model's arguments, as a pytree whose leaves are their arrays."""

    arrays: list[Any]
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})
    # For each leaf of the arguments: `None` for an array, or its type and value, since `1 == True`.
    constants: tuple[tuple[type, Any] | None, ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        """Splits the arguments. A positional number counts as an input, and a keyword's number as a setting."""
        leaves, structure = jax.tree.flatten((tuple(args), dict(kwargs)))
        positional = len(jax.tree.leaves(args)) if kwargs else len(leaves)
        constants = tuple(
            None
            if isinstance(leaf, ARRAYS) or (index < positional and type(leaf) in (int, float, complex))
            else (type(leaf), leaf)
            for index, leaf in enumerate(leaves)
        )
        return Call([leaf for leaf, fixed in zip(leaves, constants, strict=True) if not fixed], structure, constants)

    def arguments(self) -> tuple[tuple, dict[str, Any]]:
        arrays = iter(self.arrays)
        return jax.tree.unflatten(self.structure, [fixed[1] if fixed else next(arrays) for fixed in self.constants])

    def with_arrays(self, arrays: Sequence[Any]) -> "Call":
        return dataclasses.replace(self, arrays=list(arrays))

    @property
    def examples(self) -> int:
        """The size of the batch: the first axis of the first array that has one."""
        return next((np.shape(array)[0] for array in self.arrays if np.shape(array)), 0)

    def with_batch(self, size: Any) -> "Call":
        """The call's shapes, with `size` as the batch size."""

        def resize(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            batched = like.shape[:1] == (self.examples,)
            return jax.ShapeDtypeStruct((size, *like.shape[1:]) if batched else like.shape, like.dtype)

        return jax.tree.map(resize, shapes_of(self))


def shapes_of(tree: Any) -> Any:
    """The shapes and dtypes of a tree. Shardings are dropped, because they name devices and cannot be pickled."""

    def shape_of(x: Any) -> jax.ShapeDtypeStruct:
        like = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
        return jax.ShapeDtypeStruct(like.shape, like.dtype)

    return jax.tree.map(shape_of, tree)


def settings_in(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that hold no array."""
    return {name: value for name, value in kwargs.items() if not Call.of((), {name: value}).arrays}
