"""A frozen model without its arrays: what it stores, and how it runs."""

import dataclasses
import functools
from collections.abc import Callable, Set
from typing import Any

import jax
import jax.numpy as jnp

from bamsprod_optax._deploy import folding, layout
from bamsprod_optax._model.calls import Call, shapes_of
from bamsprod_optax._model.network import Arrays, Network, Settings, Trace, is_input, join, owner
from bamsprod_optax._quant import sharding
from bamsprod_optax._quant.packed import PackedArray

_STATEFUL = "Use `pack_weights`, whose model keeps its state."


def refuse_state(names: Set[str]) -> None:
    if names:
        raise ValueError(f"The model keeps state in {min(names)!r}, and a frozen model has none. {_STATEFUL}")


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A frozen model as a pure function of its stored arrays."""

    network: Network
    packed: dict[str, PackedArray]  # the shapes of the packed kernels, by name
    specs: dict[str, sharding.Spec]  # of the kernels that an Explicit mesh split
    folds: dict[str, folding.Fold] = dataclasses.field(default_factory=dict)  # by the binary layer's path
    # The arrays that the folds replace, for a call that the folds do not fit. A file does not hold them.
    spare: Arrays | None = None
    unused: frozenset[str] = frozenset()  # the variables of packed kernels' quantizers, if nothing else reads them
    sample: Call | None = None  # the shapes of a call that is known to run
    input_ranges: list[Any] | None = None  # of the sample, for the fingerprint

    @staticmethod
    def of(network: Network, arrays: Arrays) -> "Program":
        packed = {name: array for name, array in arrays.items() if isinstance(array, PackedArray)}
        split = {name: sharding.explicit_sharding(array.words[0]) for name, array in packed.items()}
        return Program(network, shapes_of(packed), {name: tuple(s.spec) for name, s in split.items() if s})

    def store(self, arrays: Arrays) -> Arrays:
        """Converts the model's arrays to the stored ones, before folding."""
        stored = {name: array for name, array in arrays.items() if name not in self.packed}
        for name in self.packed:
            whole = sharding.replicated(sharding.placement(arrays[name].words[0]))
            parts = layout.to_stored(jax.tree.map(functools.partial(sharding.place, sharding=whole), arrays[name]))
            for key, part in zip((join(owner(name), "bits"), join(owner(name), "scale")), parts, strict=True):
                if part is not None and stored.setdefault(key, part) is not part:
                    raise ValueError(
                        f"A frozen model needs the name {key!r} for a packed kernel. Rename that variable."
                    )
        return stored

    def _restore(self, stored: Arrays) -> Arrays:
        arrays = dict(stored)
        for name, like in self.packed.items():
            planes = arrays.pop(join(owner(name), "bits"))
            packed = layout.from_stored(
                like, planes, None if like.scale is None else arrays.pop(join(owner(name), "scale"))
            )
            mesh = jax.typeof(planes).sharding.mesh
            mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
            if name in self.specs and set(jax.tree.leaves(self.specs[name])) <= set(mesh.explicit_axes):
                split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*self.specs[name]))
                packed = jax.tree.map(functools.partial(sharding.place, sharding=split), packed)
            arrays[name] = packed
        return arrays

    @functools.cached_property
    def unfolded(self) -> Arrays:
        """The shapes of the stored arrays, before folding."""
        return shapes_of(jax.eval_shape(self.store, self.network.shapes | self.packed))

    def shapes(self) -> Arrays:
        """The shapes of the stored arrays."""
        dropped = self.unused.union(*(folding.replaced(layer, fold.norm) for layer, fold in self.folds.items()))
        shapes = {name: like for name, like in self.unfolded.items() if name not in dropped}
        for fold in self.folds.values():
            channels = self.network.shapes[join(fold.norm, "mean")].shape
            shapes[join(fold.norm, "threshold")] = jax.ShapeDtypeStruct(channels, jnp.int32)
            shapes[join(fold.norm, "inverted")] = jax.ShapeDtypeStruct(channels, jnp.bool)
        return shapes

    def quantizer_variables(self) -> frozenset[str]:
        """The names of the variables that belong to the quantizers of packed kernels."""
        kernels = (kernel for kernel in self.network.kernels.values() if kernel.name in self.packed)
        return frozenset(name for kernel in kernels for name in kernel.variables)

    def settings(self) -> dict[str, Settings]:
        """Each layer's settings. They include kernels' shapes, because different shapes can pack to as many words."""
        kernels = {path: kernel.name for path, kernel in self.network.kernels.items() if kernel.name in self.packed}
        shapes = {path: {"shape": list(self.packed[name].shape)} for path, name in kernels.items()}
        return {path: layer.settings | shapes.get(path, {}) for path, layer in self.network.layers.items()}

    def trace(self, unfolded: Arrays, call: Call) -> Trace:
        return self.network.trace(unfolded, call, self._restore)

    def chains(self, trace: Trace) -> list[folding.Chain]:
        """The norms that can fold, after dense and conv layers that no `scan` or `vmap` stacks."""
        scaled = {
            path: self.packed[kernel.name].scale is not None
            for path, kernel in self.network.kernels.items()
            if kernel.name in self.packed
            and self.packed[kernel.name].ndim == len(kernel.shape)
            and self.network.layers[path].settings["kind"] in folding.KINDS
        }
        return folding.find_chains(self.network, trace, scaled)

    def with_folds(self, trace: Trace) -> tuple["Program", dict[str, folding.Chain]]:
        """This program without the arrays that the traced call does not need, and the chain of each fold."""
        chains = self.chains(trace)
        while True:
            # A layer folds with one norm, and a norm with one layer.
            by_layer = {chain.layer: chain for chain in {chain.fold.norm: chain for chain in chains}.values()}
            chains = [chain for chain in chains if chain.layer in by_layer and chain.fold == by_layer[chain.layer].fold]
            read = folding.still_read(trace, chains)
            safe = [chain for chain in chains if not read & folding.replaced(chain.layer, chain.fold.norm)]
            if len(safe) == len(chains):
                folds, unused = {path: chain.fold for path, chain in by_layer.items()}, self.quantizer_variables()
                return dataclasses.replace(self, folds=folds, unused=unused - trace.read), by_layer
            chains = safe

    def written(self, trace: Trace) -> set[str]:
        """What a call changes. Weight normalisation is left out: every call rewrites that parameter from others."""
        return {
            name
            for name, origin in trace.written.items()
            if name not in self.network.trainable or any(map(is_input, origin.sources))
        } - self.network.streams.keys()

    def check_stateless(self, trace: Trace) -> None:
        """Raises if the call draws random numbers or keeps state, which a frozen model cannot."""
        if drawn := trace.read & self.network.streams.keys():
            raise ValueError(
                f"The model draws random numbers in evaluation mode, from {owner(min(drawn))!r}, and a frozen model "
                f"would repeat them. Pass the keyword that turns that off, such as `train=False`. Or: {_STATEFUL}"
            )
        written = self.written(trace)
        if updated := written & self.network.statistics:
            raise ValueError(
                f"The model updates {min(updated)!r}, so it is in training mode. "
                "Pass the keyword that selects evaluation, such as `train=False`."
            )
        if any(map(is_input, written)):
            raise ValueError(f"The model changes one of its arguments, which a frozen model cannot do. {_STATEFUL}")
        refuse_state(written & trace.read)

    def _folded(self, stored: Arrays, placeholders: Arrays, call: Call) -> tuple[Trace, list[folding.Chain]]:
        trace = self.trace({name: stored[name] for name in self.unfolded if name in stored} | placeholders, call)
        return trace, [
            chain
            for chain in self.chains(trace)
            if self.folds.get(chain.layer) in (chain.fold, chain.fold._replace(rounding=None))
        ]

    def run(self, stored: Arrays, call: Call, observe: Callable[[Trace], None] = lambda _: None) -> Any:
        # The zeros only let the model trace. No output may depend on them.
        zeros = {name: jnp.zeros(like.shape, like.dtype) for name, like in self.unfolded.items() if name not in stored}
        trace, chains = self._folded(stored, zeros, call)
        self.check_stateless(trace)
        observe(trace)
        if needed := folding.still_read(trace, chains) & zeros.keys():
            if self.spare is None:
                raise ValueError(
                    f"This call needs {min(needed)!r}, but the file holds only a threshold in its place: on the "
                    "sample, nothing but the sign of that batch norm was read. Export the model with a sample like "
                    "this call, or save `freeze(model)`, which folds nothing."
                )
            # As constants, XLA would simplify them, and so round otherwise than the model does.
            spare = {name: jax.lax.optimization_barrier(array) for name, array in self.spare.items()}
            trace, chains = self._folded(stored, spare, call)
        return folding.run(trace, chains, stored)
