"""How batches reach the devices, and how many steps a dispatch takes. CPUs stand in for accelerators."""

import itertools
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax._runs.folder import read_log
from bamsprod_optax.training import _batches, _devices, _loop
from bamsprod_optax.training._data import mapped
from bamsprod_optax.training._tasks.supervised.model import outputs_of
from tests.helpers import assert_close, assert_equal, interrupted_after, normal, run_tiny, signs, tiny_recipe
from tests.training.test_language import TINY, train
from tests.training.test_loop import weights


class Numbered:
    examples = np.arange(200, dtype=">f8").reshape(100, 2)

    def __init__(self):
        self.read = []

    def batch(self, examples, positions):
        self.read += [positions] * isinstance(positions, np.ndarray)
        return examples[positions].astype(np.float32)


def as_accelerators(monkeypatch, free=1e10):
    monkeypatch.setattr(_devices, "are_accelerators", lambda: True)
    monkeypatch.setattr(_devices, "free_memory", lambda: free)


@pytest.mark.all_devices
@pytest.mark.parametrize(("free", "reads"), [(2600, 0), (2599, len(jax.devices()))])
def test_data_that_fits_is_gathered_on_the_devices(monkeypatch, free, reads):
    as_accelerators(monkeypatch, free)
    task, positions = Numbered(), np.random.RandomState(0).randint(100, size=(3, 16))
    batches = _batches.gatherer(task, mesh := _devices.mesh_of_all(), needed_by_steps=1000)(positions)
    assert_equal(batches, task.examples[positions])
    assert len(task.read) == reads and batches.addressable_data(0).shape == (3, 16 // mesh.size, 2)


def test_a_process_reads_only_its_share(monkeypatch):
    mesh, task = jax.sharding.Mesh(jax.devices("cpu"), "batch"), Numbered()
    shares = _batches._sharding(mesh).devices_indices_map((1, 16))
    ours = {device: shares[device] for device in mesh.devices[[1, 6]]}
    monkeypatch.setattr(_batches, "_sharding", lambda _: mock.Mock(addressable_devices_indices_map=lambda _: ours))
    monkeypatch.setattr(jax, "make_array_from_single_device_arrays", mock.Mock())
    monkeypatch.setattr(_devices, "are_accelerators", lambda: False)
    _batches.gatherer(task, mesh, 0)(np.arange(16)[None])
    assert np.ravel(task.read).tolist() == [2, 3, 12, 13]


@pytest.mark.parametrize(("first", "total"), [(0, 900), (0, 7), (13, 1013), (0, 100_000)])
def test_dispatches_take_every_step_and_end_at_every_report(monkeypatch, first, total):
    as_accelerators(monkeypatch)
    monkeypatch.setattr(_loop, "REPORTS", 20)
    dispatches = list(_loop._dispatches(first, total, _loop._steps_at_once(total, 1000)))
    reports = {done for done in range(first + 1, total + 1) if done * 20 // total > (done - 1) * 20 // total}
    assert list(itertools.chain(*dispatches)) == list(range(first, total))
    assert reports == {steps.stop for steps in dispatches if steps.stop == _loop._next_report(steps.start, total)}
    assert len(set(map(len, dispatches))) <= 2 and len(dispatches) <= max(total / 10, 7)
    assert _loop._steps_at_once(total, 10**8) == 1


@pytest.mark.slow
def test_many_steps_a_dispatch_on_mapped_data_train_and_resume_as_single_steps_do(monkeypatch):
    # A float net, because rounding decides a sign wherever a whole sum equals its batch mean.
    np.savez("data.npz", images=(30 * normal(0, 200, 4, 8)).astype(np.int8), labels=np.arange(200) % 3)
    arguments = "train", "--data", "data.npz", "--float", "--augment", "flip", "--steps", 14, "--out"
    monkeypatch.setattr(_devices, "are_accelerators", lambda: False)
    run_tiny(*arguments, "single")
    as_accelerators(monkeypatch)
    monkeypatch.setattr(mapped, "LARGE", 100)
    monkeypatch.setattr(_loop, "_MOST_STEPS_AT_ONCE", 3)
    with mock.patch.object(_batches, "_from_host", None):
        with interrupted_after(4):
            run_tiny(*arguments, "many")
        run_tiny(*arguments, "many")
    with tiny_recipe():
        assert_close(weights("many"), weights("single"), 1e-3)
    assert_close(*(read_log(Path(name))[-1] for name in ("many", "single")), 1e-3)


@pytest.mark.slow
@pytest.mark.all_devices
def test_a_language_model_trains_alike_from_the_devices(monkeypatch):
    monkeypatch.setattr(_devices, "are_accelerators", lambda: False)
    train("single", *TINY, "--float", "--steps", 4)
    as_accelerators(monkeypatch)
    monkeypatch.setattr(mapped, "LARGE", 100)
    with mock.patch.object(_batches, "_from_host", None):
        train("many", *TINY, "--float", "--steps", 4)
    assert_close(read_log(Path("many")), read_log(Path("single")), 1e-3)


@pytest.mark.all_devices
@pytest.mark.slow
def test_evaluation_is_split_over_all_devices():
    layer, x, shards = bnn.BinaryLinear(40, 2, rngs=nnx.Rngs(0)), normal(0, 2100, 40), []
    expected, frozen = signs(x) @ signs(layer.kernel[...]), bnn.freeze(layer)

    def spy(x):
        shards.append([shard.data.shape for shard in x.addressable_shards])
        return frozen(x)

    assert_equal([outputs_of(layer, x), outputs_of(spy, x)], [expected] * 2)
    assert shards[0] == [(256, 40)] * len(jax.devices())


@pytest.mark.parametrize("count", [1, 2])
def test_a_single_step_is_not_in_a_loop(count):
    """There a CPU computes a convolution's gradient over ten times slower."""
    params, tx = {"w": np.ones(2, np.float32)}, optax.sgd(0.25)
    task = mock.Mock(shapes=(params, {}), is_large=False, loss=lambda p, stats, x, *_: ((p["w"] * x).sum(), stats))
    steps = _loop.make_steps(task, tx, _loop.state_shapes(task, tx, _devices.mesh_of_all()))
    arguments = _loop.State(params, {}, tx.init(params)), np.ones((count, 2), np.float32), np.arange(count), None
    assert ("stablehlo.while" in steps.lower(*arguments).as_text()) == (count > 1)
    assert steps(*arguments)[1].tolist() == [2, 1.5][:count]
