"""A training step of 2 billion parameters for 8 TPU chips, from shapes alone. Nothing is run."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from bamsprod_optax import lm
from bamsprod_optax.lm import _steps
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record

SHAPE = dict(vocab_size=32768, width=2560, num_layers=27, num_heads=20, num_kv_heads=5, mlp_width=6912, context=2048)
BATCH = 8


def lowered(mesh: Mesh, platform: str = "tpu") -> tuple[jax.stages.Lowered, dict[str, int]]:
    """The step, the number of parameters, and each device's bytes of them and of the optimizer's state."""
    config, tx = lm.Config(**SHAPE, bfloat16=True, remat=True), _steps.make_optimizer(100_000, 1.0, None)
    state = _steps.state_shapes(config, tx, mesh)
    windows = jax.ShapeDtypeStruct((BATCH, config.context + 1), jnp.int32, sharding=_steps.by_rows(mesh))
    sizes = {
        name: sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(x))
        for name, x in state._asdict().items()
    }
    sizes["parameters"] = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    return _steps.make_step(config, tx, mesh).trace(state, windows).lower(lowering_platforms=(platform,)), sizes


def measure() -> dict[str, int]:
    """Scratch space is known only after compiling, which without a TPU can be done only for CPUs."""
    mesh = Mesh(np.array(jax.devices("cpu")), "batch")
    sizes = lowered(mesh)[1]
    return sizes | {"cpu_scratch": lowered(mesh, "cpu")[0].compile().memory_analysis().temp_size_in_bytes}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    record(RESULTS / "lm_sharding.json", describe(), {"8 devices": measure})
