"""Binary layers and model tools for Flax Linen."""

from bamsprod_optax.linen._activations import (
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
from bamsprod_optax.linen._binarize import binarize
from bamsprod_optax.linen._blocks import BiRealBlock
from bamsprod_optax.linen._layers import BinaryConv, BinaryConvTranspose, BinaryDense
from bamsprod_optax.linen._tools import (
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
    "BinaryDense",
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
