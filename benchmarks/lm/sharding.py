"""A training step of 2 billion parameters for 8 TPU chips, from shapes alone. Nothing is run."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from bamsprod_optax import auto_bamsprod, lm
from bamsprod_optax.training import _devices, _loop
from bamsprod_optax.training._tasks.language.task import LanguageTask
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record

SHAPE = dict(vocab_size=32768, width=2560, num_layers=27, num_heads=20, num_kv_heads=5, mlp_width=6912, context=2048)
BATCH = 8


def lowered(mesh: Mesh, platform: str = "tpu") -> tuple[jax.stages.Lowered, dict[str, int]]:
    """The step, the number of parameters, and each device's bytes of them and of the optimizer's state."""
    task = LanguageTask(lm.Config(**SHAPE, bfloat16=True, remat=True), mesh, None, BATCH)
    state = _loop.state_shapes(task, tx := auto_bamsprod(100_000, stacked=task.stacked), mesh)
    windows = jax.ShapeDtypeStruct((BATCH, SHAPE["context"] + 1), jnp.int32, sharding=_devices.by_rows(mesh))
    sizes = {name: _devices.bytes_per_device(getattr(state, name)) for name in ("params", "opt_state")}
    sizes["parameters"] = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    traced = _loop.make_step(task.loss, tx, state).trace(state, windows, np.int32(0), None)
    return traced.lower(lowering_platforms=(platform,)), sizes


def measure() -> dict[str, int]:
    """Scratch space is known only after compiling, which without a TPU can be done only for CPUs."""
    mesh = Mesh(np.array(jax.devices("cpu")), "batch")
    sizes = lowered(mesh)[1]
    return sizes | {"cpu_scratch": lowered(mesh, "cpu")[0].compile().memory_analysis().temp_size_in_bytes}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    record(RESULTS / "lm_sharding.json", describe(), {"8 devices": measure})
