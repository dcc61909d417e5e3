"""The training loop, through the command line."""

import dataclasses
import itertools
import platform
import re
import shutil
import socket
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.datasets import load_digits

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax._runs import checkpoints
from bamsprod_optax._runs.folder import read_log
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.training import _devices, _loop
from bamsprod_optax.training._data import memory
from bamsprod_optax.training._optimizers import make_optimizer
from bamsprod_optax.training._tasks.supervised import trained
from bamsprod_optax.training._tasks.supervised.description import stored_in
from bamsprod_optax.training._tasks.supervised.recipes import RECIPES
from tests.helpers import (
    COMMAND,
    FIXTURES,
    assert_close,
    assert_equal,
    final,
    finish,
    interrupted_after,
    normal,
    problem,
    run,
    run_tiny,
    start,
    tiny_recipe,
)
from tests.models import call


def weights(folder):
    return nnx.state(trained.load(Path(folder)).model, nnx.Param)


@pytest.mark.slow
@pytest.mark.parametrize("accelerated", [False, True])
def test_an_interrupted_run_resumes_exactly(accelerated, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_devices, "are_accelerators", lambda: accelerated)  # They take many steps in a dispatch.
    arguments = "train", "--steps", 40, "--augment", "erase", "--out"
    run(*arguments, "whole")
    with interrupted_after(20):
        run(*arguments, "parts")
    capsys.readouterr()
    run(*arguments, "parts")
    printed = capsys.readouterr()
    assert "20/40" in printed.err and " 0/40" not in printed.err
    assert float(re.search(r"Test accuracy: (.*)%", printed.out)[1]) > 85
    assert_equal(weights("parts"), weights("whole"))
    assert read_log(tmp_path / "parts") == read_log(tmp_path / "whole")
    assert (tmp_path / "parts" / "training.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_finished_run_goes_on_to_more_steps_but_not_to_fewer(tmp_path, capsys):
    run_tiny("train", "--out", tmp_path)
    run_tiny("train", "--steps", 60, "--out", tmp_path)
    log = read_log(tmp_path)
    assert [record["step"] for record in log] == [10, 20, 30, 60] and log[2]["loss"] < log[0]["loss"] - 0.3
    score = capsys.readouterr().out.splitlines()[-1]
    run_tiny("train", "--out", tmp_path)
    assert capsys.readouterr().out.splitlines()[-1] == score and read_log(tmp_path) == log
    for flags, message in ((("--steps", 40), "of 60 steps"), (("--optimizer", "bop"), "optimizer is auto_bamsprod")):
        with pytest.raises(SystemExit, match=message):
            run_tiny("train", *flags, "--out", tmp_path)


@pytest.mark.slow
def test_checkpoints_follow_the_clock(monkeypatch):
    monkeypatch.setattr(_loop, "time", mock.Mock(monotonic=itertools.count().__next__))  # A second for each reading.
    monkeypatch.setattr(_loop, "CHECKPOINT_SECONDS", 8)
    monkeypatch.setattr(_loop, "_MOST_STEPS_AT_ONCE", 1)  # The clock is read once for each dispatch.
    with mock.patch.object(checkpoints, "save", wraps=checkpoints.save) as save:
        run_tiny("train", "--steps", 60, "--out", "run")
    # A save that took 2 seconds is followed by 40 of training.
    assert [call.args[2] for call in save.call_args_list] == [8, 47, 60]


@pytest.mark.slow
def test_a_command_that_failed_does_not_block_the_corrected_one(tmp_path):
    with pytest.raises(SystemExit, match="not finite"):
        run_tiny("train", "--rate-factor", 1e39, "--out", tmp_path)
    run_tiny("train", "--learning-rate", 0.02, "--out", tmp_path)
    assert any(key.endswith("band_lower") for key in read_log(tmp_path)[0])  # A learning rate selects `bamsprod`.


@pytest.mark.parametrize("name", ["adam", "amsgrad", "bop"])
def test_the_rivals_are_the_usual_ones(name):
    settings = dataclasses.replace(Settings.read(FIXTURES / "v4" / "run"), optimizer=name, learning_rate=0.3, steps=40)
    (params, grads), (binary, real) = problem(), (optax.cosine_decay_schedule(rate, 40) for rate in (0.3, 0.01))
    found = final(make_optimizer(settings), params, grads)
    assert_close(found["bias"], final(getattr(optax, name.replace("bop", "adam"))(real), params, grads)["bias"])
    clip = optax.stateless(lambda u, w: jax.tree.map(lambda u, w: (w + u).clip(-1, 1) - w, u, w))
    expected = bo.bop(real, binary) if name == "bop" else optax.chain(getattr(optax, name)(binary), clip)
    assert_close(found["layer"], final(expected, params, grads)["layer"])


@pytest.mark.parametrize("same_classes", [True, False])
@pytest.mark.slow
def test_init_takes_another_runs_weights_and_units(same_classes):
    digits = load_digits()
    np.savez("other.npz", images=digits.images / 2, labels=digits.target if same_classes else digits.target % 3)
    first = shutil.copytree(FIXTURES / "v6" / "run", "first")
    train = "train", "--data", "other.npz", "--init", first, "--rate-factor", 1e-9, "--out", "second"
    run_tiny(*train)
    with tiny_recipe():
        before, after = (weights(name)["body"]["layers"] for name in ("first", "second"))
    for layer in range(1, 5 if same_classes else 3):
        assert_close(after[layer], before[layer], 1e-6)
    assert stored_in(checkpoints.latest(Path("second"))).preprocessing.spread == (8,)
    shutil.rmtree(first)
    run_tiny(*train, "--steps", 22)


@pytest.mark.parametrize("first_step", ["--real-weights", "--float"])
@pytest.mark.slow
def test_two_step_training(first_step):
    Path("two_steps.py").write_text(
        "from flax import nnx\nfrom bamsprod_optax import nnx as bnn\n"
        "def net(shape, classes, rngs):\n"
        "    quantizers = dict(kernel_quantizer=bnn.LearnedScale(), input_quantizer=bnn.RSign(64))\n"
        "    layer = bnn.BinaryLinear(64, classes, **quantizers, rngs=rngs)\n"
        "    return nnx.Sequential(lambda x: x.reshape(x.shape[0], 64), layer)\n"
    )
    model = "--model", "two_steps:net"
    run_tiny("train", *model, first_step, "--out", "first")
    with pytest.raises(SystemExit, match=f"{first_step}, so it has no bits"):
        run_tiny("export", "first", "first.safetensors", *model)
    run_tiny("train", *model, "--init", "first", "--rate-factor", 1e-9, "--out", "second")
    before, after = (trained.load(Path(name), model[1]).model.body.layers[1] for name in ("first", "second"))
    assert before.kernel_quantizer is None and isinstance(before.input_quantizer, bnn.RSign) == (
        first_step != "--float"
    )
    assert_close(after.kernel[...], before.kernel[...], 1e-6)
    assert_close(np.exp(after.kernel_quantizer.log_scale[...]), np.abs(before.kernel[...]).mean(0))


@pytest.mark.slow
def test_init_refuses_another_model():
    with pytest.raises(SystemExit, match="has no body/layers/1/binary_kernel.* of shape .64, 1024"):
        run_tiny("train", "--init", FIXTURES / "v4" / "run", "--recipe", "mlp")


@pytest.mark.parametrize(("free", "message"), [(1e3, "The model needs"), (2e7, "A step on 8,192 examples needs")])
def test_what_does_not_fit_in_memory_is_refused_before_it_runs(tmp_path, monkeypatch, free, message):
    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator has its own memory")
    monkeypatch.setattr(memory, "free", lambda: free)
    with pytest.raises(SystemExit, match=message):
        run("train", "--batch-size", 8192)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told")
@pytest.mark.slow
def test_training_reuses_freed_memory_and_the_function_then_gives_it_back(tmp_path):
    code = """
import resource, sys
from bamsprod_optax import training
from bamsprod_optax.training import _loop

def faults():
    bytearray(10**8)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    bytearray(10**8)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

_loop.tqdm = lambda **_: sys.exit(faults())  # The steps would begin here.
try:
    training.run("train", optimizer="adam", out=sys.argv[1])
except SystemExit as stop:
    print(stop.code, faults())
"""
    during, after = map(int, finish(start("-c", code, tmp_path)).split()[-2:])
    assert during < 20 < after


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told")
@pytest.mark.slow
def test_the_command_lets_other_threads_reuse_freed_memory():
    code = """
import os, resource, threading
from bamsprod_optax.training import _cli, _devices

def faults():
    bytearray(10**8)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    bytearray(10**8)
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

os.cpu_count = lambda: 2
try:
    _cli.main(["--help"])
except SystemExit:
    _devices.keep_freed_memory()
    threading.Thread(target=faults).start()
"""
    assert int(finish(start("-c", code)).split()[-1]) < 20


@pytest.mark.slow
def test_devices_and_processes_agree_with_one_device(tmp_path):
    # The net is float, since rounding decides a sign wherever a whole sum equals its batch mean.
    # No input is constant, as some of the digits' pixels are: its gradient would be nothing but rounding error.
    np.savez(data := tmp_path / "data.npz", images=normal(0, 400, 4, 8), labels=normal(1, 400))
    arguments = "train", "--data", data, "--float", "--steps", 2, "--rate-factor", 50, "--out"
    with socket.socket() as probe:
        probe.bind(("localhost", 0))
        group = "--coordinator", f"localhost:{probe.getsockname()[1]}", "--processes", 2, "--process-id"
    processes = [start(*COMMAND, *arguments, tmp_path / "two", *group, index) for index in range(2)]
    try:
        assert ["Test: RMSE" in finish(process) for process in processes] == [True, False]
    finally:
        for process in processes:
            process.kill()
    run(*arguments, tmp_path / "one")
    finish(start(*COMMAND, *arguments, tmp_path / "eight", devices=8))
    expected = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(weights(tmp_path / "one"))])
    for name in ("two", "eight"):
        actual = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(weights(tmp_path / name))])
        assert np.mean(np.abs(actual - expected) < 1e-4) > 0.99, name
        assert_close(*([line["loss"] for line in read_log(tmp_path / n)] for n in (name, "one")), 1e-3)


@pytest.mark.skipif(not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist")
@pytest.mark.slow
def test_a_saved_model_predicts_all_10000_images_alike_in_a_new_process(tmp_path):
    file = tmp_path / "model.safetensors"
    run("train", "--data", "fashion-mnist", "--steps", 60, "--out", tmp_path)
    run("export", tmp_path, file)
    output = finish(start(*COMMAND, "evaluate", tmp_path, "--frozen", file))
    assert "Same prediction as the trained model: 10000 of 10000" in output
    assert float(re.search(r"Test accuracy: (.*)%", output)[1]) > 65


@pytest.mark.parametrize("name", ["voting", "conv", "deep"])  # `deep` holds `bireal`'s blocks.
@pytest.mark.slow
def test_recipes_take_odd_colour_images_and_freeze(name):
    model, x = RECIPES[name].build((9, 7, 3), 4, nnx.Rngs(0)), np.round(normal(0, 3, 9, 7, 3))
    model.eval()
    assert_close(bnn.freeze(model, x)(x), call(model, x), 1e-3, 1e-4)


def test_voting_lifts_each_images_shadows_onto_a_grid():
    lift = RECIPES["voting"].build((1, 3, 1), 2, nnx.Rngs(0)).layers[0]
    lifted = lift(np.float32([[-1, -0.75, 3], [5, 7, 5]]).reshape(2, 1, 3, 1))
    assert lifted.reshape(2, 3).tolist() == [[0, 1, 4], [0, 45 / 16, 0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "--data", "absent.npz"), "does not exist"),
        (("train", "--batch-size", 9), "multiple of the 8 devices"),
        (("train", "--batch-size", 2**40), "A step on .* needs .* GB of memory.*Lower --batch-size"),
        (("train", "--optimizer", "adam", "--rate-factor", 2), "only the one for `adam`"),
        (("train", "--optimizer", "auto_bamsprod", "--learning-rate", 2), "only the one for `auto_bamsprod`"),
        (("train", "--init", FIXTURES / "v4" / "classifier.safetensors"), "no latent weights"),
        (("train", "--processes", 2), "need --coordinator"),
        (("evaluate", "."), "holds no run"),
        (("train", "--size", 8), "--size does not apply"),
        (("train", "--teacher", "absent"), "holds no run"),
        (("train", "--model", "build"), "module:function"),
        (("train", "--model", "absent:build"), "cannot be imported"),
        (("train", "--model", "math:sqrt"), r"must take \(shape, classes, rngs\)"),
    ],
)
def test_errors_are_one_line_and_write_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.setattr(jax, "devices", lambda devices=jax.devices("cpu"): devices)  # noqa: B008
    with pytest.raises(SystemExit, match=f"^bamsprod: .*{message}"):
        run(*arguments)
    assert not list(tmp_path.iterdir())
