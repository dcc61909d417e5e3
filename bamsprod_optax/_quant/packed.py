"""`PackedArray`, which stores a quantized kernel as bits."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from bamsprod_optax._quant import bits, groups, sharding
from bamsprod_optax._quant.encoding import (
    Axes,
    Encoding,
    PureModule,
    Quantizer,
    check_quantizer,
    encoding_of,
    factor,
    split_values,
)
from bamsprod_optax._quant.quantizers import ste_sign

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one kernel maps to words. Pickles hold these fields."""

    shape: Shape
    contracted: Axes  # the axes that a product sums over, in order
    dtype: np.dtype  # of the latent weights
    declared: bool  # whether the quantizer declared the encoding, or it was read from the values
    stacked: Axes = ()  # the axes of a stack of kernels, if they do not lead

    @property
    def inputs(self) -> int:
        return math.prod(self.shape[axis] for axis in self.contracted)

    @property
    def outputs(self) -> Shape:
        return tuple(size for axis, size in enumerate(self.shape) if axis not in self.contracted)

    @property
    def word_shape(self) -> Shape:
        return groups.coarse_shape(self.shape, self.contracted, bits.WORD)

    def as_matrix(self, array: jax.Array) -> jax.Array:
        """Reshapes a kernel or its words to (inputs, outputs)."""
        count = len(self.contracted)
        moved = jnp.moveaxis(array, self.contracted, range(count))
        return moved.reshape(math.prod(moved.shape[:count]), math.prod(moved.shape[count:]))

    def from_matrix(self, matrix: jax.Array, shape: Shape) -> jax.Array:
        moved = matrix.reshape((*(shape[axis] for axis in self.contracted), *self.outputs))
        return jnp.moveaxis(moved, range(len(self.contracted)), self.contracted)

    def stack_axes(self, ndim: int) -> Axes:
        count = ndim - len(self.shape)
        return self.stacked if count == len(self.stacked) else tuple(range(count))


def vmap_axes(function: Callable[..., Any], inputs: Axes, outputs: Axes) -> Callable[..., Any]:
    """`jax.vmap` over several axes, each tuple in rising order."""
    for source, target in zip(inputs, outputs, strict=True):
        function = jax.vmap(function, source, target)
    return function


class _NotLatentError(TypeError, AttributeError):
    """A packed kernel was used as an array. It is an `AttributeError` too, so that `hasattr` returns False."""


def _raise_not_latent(*_: object, **__: object) -> NoReturn:
    raise _NotLatentError(
        "This kernel is packed, so its latent weights are gone. Multiply by it with its layer or `binary_dot`, or "
        "read its quantized values with `unpack()`. Given a sample, `pack_weights` and `freeze` leave a kernel "
        "unpacked if other code reads it."
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedArray:
    """A quantized kernel at one bit a weight, or two for ternary levels. `binary_dot` and the binary layers take it.

    It is a pytree whose leaves have the kernel's axes, so `scan`, `vmap` and `shard_map` slice it as they would the
    kernel. It is not an array: arithmetic on it raises a `TypeError`.

    Attributes:
        words: One `uint32` array for signs. Ternary levels are the mean of two.
        scale: One value for each output or for each group of its inputs, or `None`.
        encoding: The levels, and how many of the scales differ.

    Examples:
        >>> kernel = PackedArray.quantize(jnp.full((64, 8), -0.5), scaled_sign)
        >>> kernel
        PackedArray(float32[64, 8], sign, 96 bytes)
        >>> print(kernel.unpack()[0, 0], binary_dot(jnp.ones(64), kernel)[0])
        -0.5 -32.0
    """

    words: tuple[jax.Array, ...]
    scale: jax.Array | None
    encoding: Encoding = dataclasses.field(metadata={"static": True})
    _layout: Layout = dataclasses.field(metadata={"static": True})

    @staticmethod
    def quantize(kernel: ArrayLike, quantizer: Quantizer = ste_sign, axis: int | Sequence[int] = 0) -> "PackedArray":
        """Quantizes latent weights and packs them. For a stack of kernels, use `jax.vmap`.

        Args:
            kernel: The latent weights.
            quantizer: As in training. Under a transform it must declare its `Encoding`.
            axis: The axes of the inputs, which the product sums over.
        """
        check_quantizer("quantizer", quantizer)
        kernel = jnp.asarray(kernel)
        contracted = tuple(sorted(np.lib.array_utils.normalize_axis_tuple(axis, kernel.ndim)))
        return pack_kernel(kernel, quantizer, contracted, as_matrix=True)

    def unpack(self) -> jax.Array:
        """The quantized values."""
        return values_of(self, self.dtype)

    @property
    def shape(self) -> Shape:
        """The kernel's shape, with any stacked axes."""
        stack, sizes = self._layout.stack_axes(self.ndim), iter(layout_of(self).shape)
        return tuple(size if axis in stack else next(sizes) for axis, size in enumerate(self.words[0].shape))

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the latent weights."""
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        return self.words[0].ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def __getitem__(self, index: object) -> "PackedArray":
        return self if index is ... else _raise_not_latent()  # `variable[...]` is how NNX reads a value.

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            _raise_not_latent()
        raise AttributeError(f"'PackedArray' object has no attribute {name!r}")

    def __repr__(self) -> str:
        if not all(getattr(plane, "dtype", None) == jnp.uint32 for plane in self.words):  # A tree of specs, say.
            return f"PackedArray(words={self.words}, scale={self.scale})"
        return f"PackedArray({self.dtype}{list(self.shape)}, {self.encoding.levels}, {self.nbytes:,} bytes)"

    __array__ = __jax_array__ = __neg__ = __abs__ = __pow__ = __lt__ = __le__ = __gt__ = __ge__ = _raise_not_latent
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _raise_not_latent
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _raise_not_latent


def is_packed(node: object) -> bool:
    return isinstance(node, PackedArray)


def layout_of(packed: PackedArray) -> Layout:
    """The layout of the words that `packed` holds. Under `shard_map`, they are one shard of the kernel."""
    layout, words = packed._layout, packed.words[0]
    stack = layout.stack_axes(words.ndim)
    held = [size for axis, size in enumerate(words.shape) if axis not in stack]
    if words.dtype != jnp.uint32 or len(held) != len(layout.shape):
        raise TypeError(
            f"The words of a packed kernel of shape {layout.shape} were changed to {words.dtype}{list(words.shape)}. "
            "Code that maps over parameters must skip it: pass `is_leaf=lambda x: isinstance(x, PackedArray)`."
        )
    shape = []
    for axis, (size, count, part) in enumerate(zip(layout.shape, layout.word_shape, held, strict=True)):
        if part != count and (size * part % count or (axis in layout.contracted and layout.inputs % bits.WORD)):
            raise ValueError(
                f"A packed kernel of shape {layout.shape} was split along axis {axis}, but not between words. "
                f"Give each part a multiple of {bits.WORD} inputs, or split another axis."
            )
        shape.append(size if part == count else size * part // count)
    return dataclasses.replace(layout, shape=tuple(shape))


def check_shard(packed: PackedArray) -> None:
    """Raises if `shard_map` split weights that share a scale: in training, each shard computed its own scale."""
    whole, part = packed._layout, layout_of(packed)
    shared = {None: (), "group": (), "output": whole.contracted, "tensor": range(len(whole.shape))}
    axes = shared[packed.encoding.scale if whole.declared else "tensor"]
    size, scale = packed.encoding.group_size, packed.scale
    if size and scale is not None and scale.size * size != packed.size:
        axes = whole.contracted
    if any(whole.shape[axis] != part.shape[axis] for axis in axes):
        raise ValueError(
            f"A kernel was packed whole, as {whole.shape}, and is used in parts of {part.shape}. In training each "
            "part has its own scale, so the results would differ. Shard it with `jit` instead of `shard_map`, or "
            "use a quantizer that declares no scale, or one per output while only outputs are split."
        )


def levels_of(packed: PackedArray, dtype: DTypeLike) -> jax.Array:
    """Unpacks the levels, without their scale."""
    layout = layout_of(packed)
    stack = layout.stack_axes(packed.ndim)

    def unpack_one(words: tuple[jax.Array, ...]) -> jax.Array:
        first, *rest = (bits.unpack(layout.as_matrix(plane), layout.inputs, 0, dtype) for plane in words)
        return layout.from_matrix((first + rest[0]) / 2 if rest else first, layout.shape)

    return sharding.with_auto_axes(
        vmap_axes(unpack_one, stack, stack), packed.words, result=lambda like: sharding.divisible(like, packed.shape)
    )


def values_of(packed: PackedArray, dtype: DTypeLike) -> jax.Array:
    """Unpacks the levels, and multiplies them by any scale."""
    levels, scale = levels_of(packed, dtype), packed.scale
    if scale is not None and packed.encoding.group_size:
        stack = packed._layout.stack_axes(packed.ndim)
        kernel_axes = [axis for axis in range(packed.ndim) if axis not in stack]
        scale = groups.repeat(scale, tuple(kernel_axes[axis] for axis in packed._layout.contracted), levels)
    return levels if scale is None else (levels.astype(jnp.promote_types(dtype, scale.dtype)) * scale).astype(dtype)


def with_scaled_terms(packed: PackedArray) -> PackedArray:
    """The same values, as one group for each output. A product then scales each term, not the sum."""
    if packed.scale is None or packed.encoding.group_size or not packed.size:
        return packed
    return dataclasses.replace(packed, encoding=Encoding(packed.encoding.levels, "group", packed._layout.inputs))


def _pack_one(
    layout: Layout, as_matrix: bool, kernel: jax.Array, quantizer: Quantizer
) -> tuple[tuple[jax.Array, ...], jax.Array | None, jax.Array]:
    """Returns a kernel's two bit planes, its scale, and flags for NaN weights, unpackable values and zero levels."""
    levels, scale = factor(quantizer, kernel, layout.contracted, as_matrix)
    if not layout.declared:
        levels, scale = split_values(levels, kernel, Encoding("ternary", "output"), layout.contracted)
    declared, axes = encoding_of(quantizer), layout.contracted
    size = declared.group_size if declared else None
    used = groups.reduce(jnp.any, levels != 0, axes, size) if size else (levels != 0).any(axes, keepdims=True)
    if scale is not None:
        if declared is None or declared.levels == "sign":  # Signs can hold a column of zeros only in its scale.
            scale = jnp.where(used, scale, 0)
        scale = jnp.broadcast_to(scale, used.shape)
    # A ternary 0 is +1 in the first plane and -1 in the second.
    matrices = (bits.pack_bits(layout.as_matrix(plane).T).T for plane in (levels >= 0, levels > 0))
    zeros = (levels == 0) & (groups.repeat(used, axes, levels) if size else used)
    flags = jnp.isnan(kernel).any(), jnp.isnan(levels).any(), zeros.any()
    return tuple(layout.from_matrix(matrix, layout.word_shape) for matrix in matrices), scale, jnp.stack(flags)


def pack_kernel(
    kernel: Any,
    quantizer: Quantizer,
    contracted: Axes,
    as_matrix: bool,
    stacked: Axes = (),
    name: str = "the kernel",
    assume: Encoding | None = None,
) -> PackedArray:
    """Packs an array or a `ShapeDtypeStruct`. `assume` is the encoding if none is declared and there are no values."""
    encoding, module = encoding_of(quantizer), quantizer if isinstance(quantizer, PureModule) else None
    abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((kernel, module)))
    shape = tuple(size for axis, size in enumerate(kernel.shape) if axis not in stacked)
    leading = tuple(range(len(stacked)))
    dtype = jax.dtypes.canonicalize_dtype(kernel.dtype)
    layout = Layout(shape, contracted, dtype, encoding is not None, () if stacked == leading else stacked)

    def as_stack(x: jax.Array) -> jax.Array:
        """With the stack's axes first. A variable that lacks them is shared by the stack's layers."""
        sizes = tuple(kernel.shape[axis] for axis in stacked)
        if all(x.shape[axis : axis + 1] == (size,) for axis, size in zip(stacked, sizes, strict=True)):
            return jnp.moveaxis(x, stacked, leading)
        return x if x.shape[: len(sizes)] == sizes else jax.lax.broadcast(x, sizes)

    def pack(kernel: jax.Array, module: PureModule | None) -> Any:
        one = vmap_axes(lambda w, module: _pack_one(layout, as_matrix, w, module or quantizer), leading, leading)
        return one(*jax.tree.map(as_stack, (kernel, module)))

    @jax.jit
    def run(kernel: jax.Array, module: PureModule | None) -> tuple[Any, jax.Array]:
        *parts, flags = sharding.with_auto_axes(pack, kernel, module, result=sharding.replicated)
        return jax.tree.map(lambda part: jnp.moveaxis(part, leading, stacked), parts), flags.any(leading)

    parts, flags = jax.eval_shape(run, kernel, module) if abstract else run(kernel, module)
    if not (abstract or isinstance(flags, jax.core.Tracer)):
        diverged, unpackable, has_zeros = flags.tolist()
        if diverged:
            raise ValueError(f"There is NaN in {name}, so training diverged. Pack or freeze an earlier checkpoint.")
        if unpackable:
            raise ValueError(
                f"The quantizer of {name}, {quantizer}, does not return {encoding or 'signs or ternary levels'} times "
                "at most one scale per output, so bits cannot hold it. Use `ste_sign`, `scaled_sign` or `ternary`."
            )
        assume = Encoding("ternary" if has_zeros else "sign", "output")
    if (encoding := encoding or assume) is None:
        raise ValueError(
            f"The quantizer of {name}, {quantizer}, declares no encoding, and there are no values to read one from. "
            "Set its `encoding` to an `Encoding`, or pack concrete weights outside `jit` and `vmap`."
        )
    words, scale = jax.tree.map(lambda part: sharding.place(part, sharding.placement(kernel)), parts)
    return PackedArray(words[: 1 + (encoding.levels == "ternary")], scale, encoding, layout)


def packed_spec(packed: PackedArray, spec: sharding.Spec) -> sharding.Spec:
    """A kernel's sharding annotation, replicated along each axis on which its words or scales cannot be sharded."""

    def can_shard(leaf: jax.Array, axis: int) -> bool:
        placed = sharding.placement(leaf)
        if leaf.shape[axis] == packed.shape[axis] or (placed and any(placed.spec[axis : axis + 1])):
            return True
        return placed is None and leaf.shape[axis] % 8 == 0  # The mesh is unknown. Few split an axis more finely.

    leaves = jax.tree.leaves(packed)
    return tuple(names if all(can_shard(leaf, axis) for leaf in leaves) else None for axis, names in enumerate(spec))
