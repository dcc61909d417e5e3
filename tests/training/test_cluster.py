"""When `jax.distributed` starts. It is a mock here, so nothing is contacted."""

import os
from unittest import mock

import jax
import numpy as np
import pytest

from bamsprod_optax.training import _cluster
from bamsprod_optax.training._options import Options

SRUN, TPU = {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}, {"TPU_ML_PLATFORM": "JAX"}
GKE = TPU | {"TPU_SKIP_MDS_QUERY": "true"}


@pytest.fixture
def initialize(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", mocked := mock.Mock())
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    return mocked


def join(environment, **flags):
    with mock.patch.object(_cluster, "os", mock.Mock(os, environ=environment)):
        _cluster.join(Options(data="digits", **flags))


@pytest.mark.parametrize(
    ("environment", "starts"),
    [
        (SRUN, True),
        ({}, False),
        ({"SLURM_NTASKS": "4"}, False),  # A batch script, with no `srun`.
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, True),
        (TPU, True),  # A Cloud TPU VM, whose metadata lists the hosts.
        (TPU | {"JAX_PLATFORMS": "cpu"}, False),
        (GKE | {"TPU_WORKER_HOSTNAMES": "a,b"}, True),
        (GKE | {"TPU_PROCESS_ADDRESSES_PATH": "hosts"}, True),
        (GKE | {"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True),
        (TPU | {"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        (GKE, False),
    ],
)
def test_it_starts_only_for_one_of_several_processes(initialize, environment, starts):
    join(environment)
    assert initialize.call_args_list == [mock.call()] * starts


def test_flags_prevail(initialize):
    join(SRUN, processes=1)
    join(SRUN, coordinator="localhost:1", processes=2, process_id=1)
    assert initialize.call_args_list == [mock.call("localhost:1", 2, 1)]


def test_a_sweep_or_a_cluster_that_jax_cannot_read_is_told_what_to_pass(initialize, monkeypatch):
    monkeypatch.setattr(_cluster.multihost_utils, "process_allgather", lambda own: np.array([own, own ^ 1]))
    with pytest.raises(ValueError, match="flags differ.*--processes 1"):
        join(SRUN)
    initialize.side_effect = ValueError("coordinator_address should be defined.")
    with pytest.raises(OSError, match="should be defined.*Pass --coordinator"):
        join(SRUN)


def test_a_tpu_vm_with_one_host_trains_alone_after_jax_was_used(initialize, monkeypatch):
    initialize.side_effect = RuntimeError("jax.distributed.initialize() must be called before any JAX calls")
    join(TPU)
    initialize.assert_called_once()
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(OSError, match="before any JAX calls.*Pass --coordinator"):
        join(TPU)
