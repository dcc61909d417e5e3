"""Binary layers and model tools for Flax NNX."""

from bamsprod_optax.nnx._activations import (
    LSQ,
    LearnedScale,
    RPReLU,
    RSign,
    ScheduledSign,
    SoftStart,
    StochasticSign,
    set_hardness,
    set_sharpness,
)
from bamsprod_optax.nnx._binarize import binarize
from bamsprod_optax.nnx._blocks import BiRealBlock
from bamsprod_optax.nnx._layers import BinaryConv, BinaryConvTranspose, BinaryLinear
from bamsprod_optax.nnx._tools import (
    diagnose,
    differing_outputs,
    export,
    freeze,
    load,
    pack_weights,
    reestimate_batch_stats,
    summary,
)

__all__ = [
    "LSQ",
    "BiRealBlock",
    "BinaryConv",
    "BinaryConvTranspose",
    "BinaryLinear",
    "LearnedScale",
    "RPReLU",
    "RSign",
    "ScheduledSign",
    "SoftStart",
    "StochasticSign",
    "binarize",
    "diagnose",
    "differing_outputs",
    "export",
    "freeze",
    "load",
    "pack_weights",
    "reestimate_batch_stats",
    "set_hardness",
    "set_sharpness",
    "summary",
]
