"""Pairs a saved file with a model's code, and refuses a model that computes something else."""

import dataclasses
import os

import jax

from bamsprod_optax._deploy import files, fingerprint
from bamsprod_optax._deploy.frozen import FrozenModel
from bamsprod_optax._deploy.program import Program
from bamsprod_optax._deploy.runner import Runner
from bamsprod_optax._model import weights
from bamsprod_optax._model.calls import Call, shapes_of
from bamsprod_optax._model.network import Arrays, Network, Settings, join, owner
from bamsprod_optax._quant import sharding
from bamsprod_optax._quant.encoding import Encoding
from bamsprod_optax._quant.packed import is_packed


def _program(network: Network, arrays: Arrays, sample: Call | None, stored: Arrays) -> Program:
    """Packs, in shape only, the kernels that the file holds as bits."""
    like = jax.tree.map(lambda x: sharding.place(shapes_of(x), sharding.placement(x)), arrays)
    for name, choice in weights.plan(network, arrays, sample, quiet=True).items():
        if (planes := stored.get(join(owner(name), "bits"))) is not None:
            levels = Encoding("ternary" if planes.shape[-2:-1] == (2,) else "sign", "output")
            like[name] = weights.pack_one(like, *choice, assume=levels)
    return Program.of(network, like)


def _layer_mismatch(ours: dict[str, Settings], saved: dict[str, Settings]) -> str | None:
    if unmatched := sorted(ours.keys() ^ saved.keys()):
        return f"only {'the model' if unmatched[0] in ours else 'the file'} has the layer {unmatched[0]!r}"
    for layer, settings in saved.items():
        for name, value in settings.items():
            # A quantizer may have declared its encoding since.
            declared_since = name == "inputs" and value == "custom" and ours[layer].get(name) == "signs"
            if ours[layer].get(name) != value and not (declared_since or (name, value) == ("input_encoding", None)):
                return f"{layer!r} has {name} {value} in the file, but {ours[layer].get(name)} here"
    return None


def _array_mismatch(ours: Arrays, saved: Arrays) -> str | None:
    for name in sorted(ours.keys() | saved.keys()):
        old, new = (
            f"{side[name].dtype}{list(side[name].shape)}" if name in side else "absent" for side in (saved, ours)
        )
        if old != new:
            return f"{name!r} is {old} in the file, but {new} here"
    return None


def _recorded_batch_scales(contents: files.Contents) -> bool:
    """Whether the file's outputs come from a release in which an input's scale spanned the batch."""
    encodings = filter(None, (settings.get("input_encoding") for settings in contents.settings.values()))
    return contents.version < 3 and any(scale in ("tensor", "output", "group") for _, scale in encodings)


def load(
    path: str | os.PathLike[str], network: Network, arrays: Arrays, sample: Call | None, check_outputs: bool = True
) -> FrozenModel:
    """Opens a file as a model of `network`. Only the shapes and the placement of `arrays` are read."""
    contents = files.read(path)

    def refuse(problem: str | None, advice: str = "") -> None:
        if problem:
            raise ValueError(
                f"{path} was saved from a different model: {problem}. Build the model as it was then.{advice}"
            )

    network = dataclasses.replace(network, keywords=fingerprint.keywords(contents.fingerprint) | network.keywords)
    program = _program(network, arrays, sample, contents.arrays)
    refuse(_layer_mismatch(program.settings(), contents.settings))
    if not all(network.layers[fold.norm].normalizes_last_axis for fold in contents.folds.values()):
        refuse("it folds layers that cannot fold here")
    unused = program.quantizer_variables() - contents.arrays.keys()
    program = dataclasses.replace(program, folds=contents.folds, unused=unused)
    refuse(_array_mismatch(program.shapes(), contents.arrays))
    if saved := contents.fingerprint:
        call = fingerprint.saved_call(saved, sample)
        if call:  # For saving it again.
            program = dataclasses.replace(program, sample=call, input_ranges=saved.get("ranges"))
        if check_outputs and not _recorded_batch_scales(contents):
            advice = " If it is the same, and this hardware only rounds otherwise, pass `check_outputs=False`."
            refuse(fingerprint.difference(program, contents.arrays, saved, call), advice)
    places = {name: sharding.placement(x) for name, x in arrays.items() if not is_packed(x)}
    places = {name: place for name, place in places.items() if place and isinstance(place.mesh, jax.sharding.Mesh)}
    placed = {name: jax.device_put(x, places.get(name)) for name, x in contents.arrays.items()}
    return FrozenModel(placed, Runner(program))
