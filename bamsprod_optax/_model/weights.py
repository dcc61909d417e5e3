"""Which of a model's kernels can be packed. Packing the model is then a change of leaves."""

import dataclasses
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from bamsprod_optax._model import graph
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import Arrays, Kernel, Network, Trace
from bamsprod_optax._quant.activations import HARDNESS
from bamsprod_optax._quant.encoding import SIGN, Axes, Encoding, PureModule, encoding_of
from bamsprod_optax._quant.packed import PackedArray, Shape, is_packed, pack_kernel

Plan = dict[str, tuple[Kernel, Axes]]  # by name, each kernel to pack and its stacked axes


def _uses(trace: Trace) -> tuple[dict[str, Axes | None], set[str | None]]:
    """Which axes of each kernel reach its layer, and the arrays that other code computes with."""
    axes, others = {}, {origin.copy_of for origin in trace.outputs}
    for step in graph.every_step(trace.steps):
        if step.label == graph.KERNEL:
            (origin,) = step.operands
            axes[origin.copy_of] = origin.axes
            if origin.axes and list(origin.axes) != sorted(origin.axes):  # The model transposed it.
                others.add(origin.copy_of)
        elif not (step.bodies or graph.moves(step.equation)):
            others.update(origin.copy_of for origin in step.operands)
    return {name: kept for name, kept in axes.items() if name}, others


def multiplied_only(trace: Trace) -> set[str]:
    """The names of the kernels that reach their binary layer's product as they are, and that no other code reads."""
    axes, others = _uses(trace)
    return axes.keys() - others - trace.written.keys()


def _stacked_axes(kernel: Kernel, shape: Shape, kept: Axes | None) -> Axes:
    """The axes of `shape` that the layer does not see. `kept` are those that no `scan` sliced away."""
    rank, unsliced = len(kernel.shape), range(len(shape)) if kept is None else kept
    choices = [
        axes for axes in itertools.combinations(unsliced, rank) if tuple(shape[axis] for axis in axes) == kernel.shape
    ]
    last = tuple(unsliced[len(unsliced) - rank :])
    if len(choices) > 1 and last not in choices and encoding_of(kernel.quantizer) != SIGN:
        raise ValueError(
            f"{kernel.name!r} is {shape}, and several of its axes could stack kernels of {kernel.shape}. "
            "Pass sample inputs, or stack the layers on the first axis."
        )
    own = choices[-1] if choices else last  # Nothing matches inside a `shard_map` that splits the kernel.
    return tuple(axis for axis in range(len(shape)) if axis not in own)


def plan(network: Network, arrays: Arrays, sample: Call | None, quiet: bool = False) -> Plan:
    """Chooses the kernels to pack. With a sample, a kernel that other code reads is left out."""
    kernels = {kernel.name: kernel for kernel in network.kernels.values() if kernel.quantizer is not None}
    latent = [name for name in kernels if not is_packed(arrays[name])]
    axes, others = _uses(network.trace(arrays, sample)) if sample and latent else ({}, set())
    if (shared := [name for name in latent if name in others]) and not quiet:
        problem = f"Code outside their layers reads or changes the latent weights {shared}"
        if len(shared) == len(kernels):
            raise ValueError(f"{problem}, so nothing can be packed. Read them only through their layers.")
        warnings.warn(f"{problem}, so they stay unpacked.", stacklevel=4)
    return {
        name: (kernel, _stacked_axes(kernel, arrays[name].shape, axes.get(name)) if name in latent else ())
        for name, kernel in kernels.items()
        if name not in shared
    }


def pack_one(arrays: Arrays, kernel: Kernel, stacked: Axes, assume: Encoding | None = None) -> PackedArray:
    """Packs the array of `kernel`. See `pack_kernel` for `assume`."""
    array, quantizer = arrays[kernel.name], kernel.quantizer
    if isinstance(array, PackedArray):
        return array
    assert quantizer is not None
    if isinstance(quantizer, PureModule):
        quantizer = dataclasses.replace(quantizer, variables=[arrays[name] for name in kernel.variables])
    return pack_kernel(array, quantizer, kernel.contracted, kernel.as_matrix, stacked, repr(kernel.name), assume)


def pack(network: Network, arrays: Arrays, sample: Call | None) -> Arrays:
    """Returns copies of all the arrays, with the kernels packed. Training may then donate the originals."""
    if not (chosen := plan(network, arrays, sample)):
        raise ValueError("The model has no layer with a quantized kernel. Use the binary layers, or `binarize` it.")
    for name, hardness in arrays.items():
        known = HARDNESS in name and not isinstance(hardness, jax.core.Tracer | jax.ShapeDtypeStruct)
        if known and (least := np.min(hardness)) < 1:
            raise ValueError(f"{name!r} is {least:.3g}, so its kernel is still soft. Train on at a hardness of 1.")
    packed = {name: pack_one(arrays, *chosen[name]) for name in chosen}
    copies = jax.tree.map(lambda x: x if isinstance(x, jax.ShapeDtypeStruct) else jnp.array(x), arrays | packed)
    return {name: copies[name] for name in arrays}
