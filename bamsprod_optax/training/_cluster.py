"""Joins the other processes of a run: those that the flags name, or those of a TPU pod, Slurm or Open MPI."""

import os
import zlib
from collections.abc import Mapping

import jax
import numpy as np
from jax.experimental import multihost_utils

from bamsprod_optax.training._options import Options

# Slurm's is that of `srun`. `SLURM_NTASKS` is also set for a batch script's lone process, which would wait forever.
_COUNTS = "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "MEGASCALE_NUM_SLICES"


def _may_be_tpu_pod(environment: Mapping[str, str]) -> bool:
    # JAX sets `TPU_ML_PLATFORM` on import if the machine has a TPU.
    if "TPU_ML_PLATFORM" not in environment or "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu"):
        return False
    if hosts := environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES"):
        return "," in hosts
    # Otherwise JAX reads the hosts from a file or from the VM's metadata, and finding just one does no harm.
    return "TPU_PROCESS_ADDRESSES_PATH" in environment or "TPU_SKIP_MDS_QUERY" not in environment


def _is_one_of_several(environment: Mapping[str, str]) -> bool:
    """Whether a cluster manager started several processes, in a way from which JAX can find the others."""
    return any(int(environment.get(name) or 1) > 1 for name in _COUNTS)


def _check_same_command(options: Options) -> None:
    checksums = multihost_utils.process_allgather(np.uint32(zlib.crc32(ascii(options).encode())))
    if len(np.unique(checksums)) > 1:
        raise ValueError(
            "The cluster started several processes, which train one model together, but their flags differ. Give all "
            "the same flags, or pass `--processes 1` for each to train its own model."
        )


def join(options: Options) -> None:
    """Starts `jax.distributed` if this process is one of several. That must precede any other use of a device."""
    if not options.coordinator and (options.processes not in (None, 1) or options.process_id is not None):
        raise ValueError("--processes and --process-id need --coordinator, the HOST:PORT of process 0.")
    if jax.distributed.is_initialized():
        return
    if options.coordinator:
        jax.distributed.initialize(options.coordinator, options.processes, options.process_id)
    elif options.processes == 1 or not (_is_one_of_several(os.environ) or _may_be_tpu_pod(os.environ)):
        return
    else:
        try:
            jax.distributed.initialize()
        except (RuntimeError, ValueError) as error:
            # It fails once JAX is in use, as in any notebook. A TPU's runtime counts its hosts without it.
            if not _is_one_of_several(os.environ) and jax.process_count() == 1:
                return
            raise OSError(
                f"This process could not find the others of its cluster ({error}). Pass --coordinator, --processes "
                "and --process-id, or `--processes 1` to train alone."
            ) from error
    if jax.default_backend() == "cpu":  # A cached program and a fresh one can order their collectives differently.
        jax.config.update("jax_enable_compilation_cache", False)
    if not options.coordinator:
        _check_same_command(options)
