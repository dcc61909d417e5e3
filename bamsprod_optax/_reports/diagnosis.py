"""Finds the usual reasons why a binary network stops learning. docs/diagnosis.md lists the thresholds."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bamsprod_optax._model import batch_stats
from bamsprod_optax._model.batch_stats import Tally
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import Arrays, Network, join, owner
from bamsprod_optax._optim import layers, masks, metrics
from bamsprod_optax._optim.band import WithBandState
from bamsprod_optax._optim.bop import BopState
from bamsprod_optax._optim.schedule import ScaleByAutoScheduleState
from bamsprod_optax._quant.packed import is_packed
from bamsprod_optax._reports.observation import observe, stack_of

MIN_STEPS = 50
MIN_EXAMPLES = 32


class Finding(NamedTuple):
    """One fault. `kind` is a name that the manual lists, and `message` says what to change."""

    kind: str
    layer: str
    message: str

    def __str__(self) -> str:
        return f"{self.layer or 'The model'}: {self.message}"


class Diagnosis(list[Finding]):
    """What `diagnose` returns: a list of `Finding`s. It prints as sentences, and says what was not checked."""

    unchecked = ""

    def __repr__(self) -> str:
        return "\n".join([*map(str, self or ["No problem found."]), self.unchecked]).strip()


def _not_finite(network: Network, arrays: Arrays, by_layer: dict[str, dict[str, float]]) -> list[Finding]:
    real = {name: array for name, array in arrays.items() if jnp.issubdtype(jnp.result_type(array), jnp.floating)}
    broken: dict[str, str] = {}
    for name, array in real.items():
        stack = stack_of(network, owner(name)) if owner(name) in network.kernels else ()
        stack = stack if jnp.shape(array)[: len(stack)] == stack else ()
        found = np.ravel(jnp.isnan(array).any(tuple(range(len(stack), jnp.ndim(array)))))
        broken |= {layer: name for layer, bad in zip(layers.names(owner(name), stack), found, strict=True) if bad}
    advice = "Restore a checkpoint, check the data, and lower the learning rate or wrap it in `optax.apply_if_finite`."
    if broken:
        return [Finding("nan", path, f"`{name}` holds NaN. {advice}") for path, name in broken.items()]
    first = [path for path, parts in by_layer.items() if parts["nan"]][:1]
    return [Finding("nan", path, "NaN reaches its input. Check the data and the layers before it.") for path in first]


def _signal_faults(by_layer: dict[str, dict[str, float]]) -> Iterator[Finding]:
    for path, parts in by_layer.items():
        if parts["stuck"] > 0.05:
            yield Finding(
                "weights_outside_window",
                path,
                f"{parts['stuck']:.0%} of its latent weights lie where the kernel quantizer passes no gradient, "
                "so they cannot flip back. End the optimizer with `project_latent_weights()`, and quantize kernels "
                "with `ste_sign`.",
            )
        if parts["constant"] > 0.9:
            yield Finding(
                "constant_sign",
                path,
                f"{parts['constant']:.0%} of its input channels have the same sign for every example, so they carry "
                "nothing. Remove any ReLU before the sign, or centre the input; in a first layer, set "
                "`input_quantizer=None`.",
            )
        elif parts["blocked"] > 0.8:
            yield Finding(
                "activations_outside_window",
                path,
                f"{parts['blocked']:.0%} of its inputs lie outside the straight-through window, so little gradient "
                "reaches the layers before it. Put a batch norm before the sign.",
            )


def _stale_statistics(network: Network, arrays: Arrays, fresh: dict[str, Tally], examples: int) -> Iterator[Finding]:
    for path, tally in fresh.items():
        mean, var = (np.asarray(arrays[join(path, name)], np.float64) for name in ("mean", "var"))
        epsilon = network.layers[path].settings["epsilon"] if path in network.layers else 1e-5
        std, true_std = np.sqrt(var + epsilon), np.sqrt(tally.var + epsilon)
        gaps = np.maximum(np.abs(mean - tally.mean) / true_std, np.abs(np.log(std / true_std)))
        gaps = np.median(np.where(tally.size > 0, gaps, 0), -1)
        for layer, gap in zip(layers.names(path, gaps.shape), gaps.ravel(), strict=True):
            if gap > 0.15 + 2 / np.sqrt(examples):
                yield Finding(
                    "stale_batch_stats",
                    layer,
                    f"its running statistics are about {gap:.1f} standard deviations from this sample's, so evaluation "
                    "differs from training. Call `reestimate_batch_stats`, or lower the batch norm's momentum.",
                )


def _kernels(network: Network, tree: Any) -> Iterator[tuple[int, str, jax.Array]]:
    """The index, layer and leaf of each binary kernel in a tree shaped like the parameters."""
    paths = {kernel.name: path for path, kernel in network.kernels.items() if kernel.quantizer}
    for index, (name, leaf) in enumerate(masks.by_name(tree).items()):
        name = name if name in paths else name.removeprefix("params/")
        if name in paths:
            yield index, paths[name], leaf


def _optimizer_faults(network: Network, opt_state: optax.OptState | None) -> Iterator[Finding]:
    states: list[Any] = metrics.band_states(opt_state) + metrics.states(opt_state, BopState)
    for state in states:
        has_band = isinstance(state, WithBandState)
        flags, tree = (state.band.binary, state.moments.nu) if has_band else (state.binary, state.mu)
        for index, path, _ in _kernels(network, tree):
            if not flags[index]:
                yield Finding(
                    "treated_as_real",
                    path,
                    "the optimizer treats its kernel as real, so nothing keeps it in [-1, 1]. "
                    "Mark it in `binary=`, or leave that argument out.",
                )
            elif has_band and int(flags[index]) != math.prod(stack := stack_of(network, path)):
                yield Finding(
                    "wrong_stacking",
                    path,
                    f"its kernel holds {math.prod(stack)} layers, but the optimizer takes it for {int(flags[index])}, "
                    f"so some can get steps of the wrong length. Give it {len(stack)} in the optimizer's `stacked=`.",
                )


def _schedule_faults(opt_state: optax.OptState | None) -> Iterator[Finding]:
    if any(state.ended[...] for state in metrics.states(opt_state, ScaleByAutoScheduleState)):
        yield Finding(
            "schedule_ended",
            "",
            "its learning rate has fallen to 0, so its last updates changed nothing. To train on, keep the "
            "optimizer's state and raise `total_steps`, or lengthen the `schedule`.",
        )


def _flips(network: Network, state: metrics.TrackFlipsState) -> Iterator[tuple[str, dict[str, float]]]:
    for _, path, history in _kernels(network, state.history):
        stack = stack_of(network, path)
        vectors = jax.device_get(layers.map_layers(metrics.measure_flips, [stack], [[history]])[1])
        for index, layer in enumerate(layers.names(path, stack)):
            yield layer, {name: vector[index] for name, vector in zip(metrics.FLIP_METRICS, vectors, strict=True)}


def _flip_faults(network: Network, state: metrics.TrackFlipsState) -> Iterator[Finding]:
    for path, parts in _flips(network, state):
        if parts["never_flipped"] > 0.995:
            yield Finding(
                "frozen",
                path,
                f"{parts['never_flipped']:.1%} of its weights have not flipped in {state.count[...]} steps. Raise the "
                "learning rate or start with smaller latent weights, and check that a gradient reaches it.",
            )
        elif parts["oscillating"] > 0.1:
            yield Finding(
                "thrashing",
                path,
                f"{parts['oscillating']:.0%} of its weights flipped back and forth in the last {metrics.WINDOW} "
                "steps. Lower the learning rate or let it decay; with `bamsprod`, raise `band_rate`.",
            )


def diagnose(network: Network, arrays: Arrays, sample: Call | None, opt_state: optax.OptState | None) -> Diagnosis:
    examples = sample.examples if sample else 0
    if sample is None or examples < MIN_EXAMPLES:
        raise ValueError(
            f"`diagnose` got {examples} examples. Pass a batch of at least {MIN_EXAMPLES} training inputs."
        )
    if not network.kernels:
        raise ValueError("The model has no binary layer to diagnose. Use the binary layers, or `binarize` it.")
    if any(map(is_packed, arrays.values())):
        raise ValueError("`diagnose` reads the latent weights, which a packed model lacks. Pass the trained model.")
    by_layer, fresh = observe(network, arrays, sample)
    if broken := _not_finite(network, arrays, by_layer):
        return Diagnosis(broken)  # NaN spoils every other measurement.
    tracked = [state for state in metrics.states(opt_state, metrics.TrackFlipsState) if state.count[...] >= MIN_STEPS]
    diagnosis = Diagnosis(
        [*_schedule_faults(opt_state), *_optimizer_faults(network, opt_state), *_signal_faults(by_layer)]
    )
    diagnosis += [finding for state in tracked for finding in _flip_faults(network, state)]
    diagnosis += _stale_statistics(network, arrays, fresh, examples)
    if not tracked:
        diagnosis.unchecked = (
            f"Flips were not checked: chain `track_flips()`, train for {MIN_STEPS} steps or more, and pass `opt_state`."
        )
    if missed := batch_stats.unmeasured(network, arrays, sample, fresh):
        diagnosis.unchecked = f"{diagnosis.unchecked}\nThe statistics of {missed} could not be measured.".strip()
    return diagnosis
