"""Train 1-bit neural networks in JAX. The Flax layers are in `bamsprod_optax.nnx` and `bamsprod_optax.linen`."""

from bamsprod_optax._deploy.frozen import FrozenModel
from bamsprod_optax._migration import migrate_state
from bamsprod_optax._model.forward import binary_dot
from bamsprod_optax._model.names import transfer_weights, with_float_names
from bamsprod_optax._optim.auto import auto_bamsprod
from bamsprod_optax._optim.averaging import averaged_params, track_average
from bamsprod_optax._optim.bamsprod import bamsprod
from bamsprod_optax._optim.band import band_edges, with_band
from bamsprod_optax._optim.bop import bop, bop2
from bamsprod_optax._optim.distillation import distillation_loss
from bamsprod_optax._optim.finder import find_learning_rate
from bamsprod_optax._optim.masks import binary_mask
from bamsprod_optax._optim.metrics import metrics, track_flips
from bamsprod_optax._optim.orthogonal import orthogonalize
from bamsprod_optax._optim.projection import project_latent_weights
from bamsprod_optax._optim.rates import scale_by_layer_rates
from bamsprod_optax._optim.running_max import scale_by_running_max
from bamsprod_optax._optim.schedule import scale_by_auto_schedule
from bamsprod_optax._optim.transforms import scale_by_bamsprod
from bamsprod_optax._quant.bits import pack, unpack
from bamsprod_optax._quant.encoding import Encoding
from bamsprod_optax._quant.input_quantizers import dorefa, ste_heaviside, xnor_sign
from bamsprod_optax._quant.packed import PackedArray
from bamsprod_optax._quant.quantizers import (
    approx_sign,
    int8_per_token,
    scaled_sign,
    ste_sign,
    stochastic_sign,
    swish_sign,
    tanh_sign,
    ternary,
)
from bamsprod_optax._reports.diagnosis import Diagnosis, Finding
from bamsprod_optax._reports.summary import Summary, SummaryRow

__all__ = [
    "Diagnosis",
    "Encoding",
    "Finding",
    "FrozenModel",
    "PackedArray",
    "Summary",
    "SummaryRow",
    "approx_sign",
    "auto_bamsprod",
    "averaged_params",
    "bamsprod",
    "band_edges",
    "binary_dot",
    "binary_mask",
    "bop",
    "bop2",
    "distillation_loss",
    "dorefa",
    "find_learning_rate",
    "int8_per_token",
    "metrics",
    "migrate_state",
    "orthogonalize",
    "pack",
    "project_latent_weights",
    "scale_by_auto_schedule",
    "scale_by_bamsprod",
    "scale_by_layer_rates",
    "scale_by_running_max",
    "scaled_sign",
    "ste_heaviside",
    "ste_sign",
    "stochastic_sign",
    "swish_sign",
    "tanh_sign",
    "ternary",
    "track_average",
    "track_flips",
    "transfer_weights",
    "unpack",
    "with_band",
    "with_float_names",
    "xnor_sign",
]
