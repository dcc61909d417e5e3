"""What we ship, compiled for an H100 and a T4. Nothing is run."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

pytest.importorskip("jax", "0.12", reason="older GPU compilers describe no devices")
pytest.importorskip("jax_plugins.xla_cuda12", reason="CONTRIBUTING.md says how to install the GPU compiler")

import bamsprod_optax as bo
from bamsprod_optax import lm
from bamsprod_optax import nnx as bnn
from bamsprod_optax.check._cases import OPTIMIZERS
from bamsprod_optax.training import _batches, _cli, _devices, _loop
from bamsprod_optax.training._tasks.language.sequences import Sequences
from bamsprod_optax.training._tasks.language.task import LanguageTask, Tokens
from benchmarks import gpu_memory
from benchmarks._gpu import GPUS, compiled_for, mesh_of
from tests.helpers import step_with
from tests.models import IMAGES, net

each_gpu = pytest.mark.parametrize("gpu", GPUS)


@pytest.fixture(autouse=True)
def default_precision():
    with jax.default_matmul_precision(None):
        yield


def operand_types(compiled):
    """The dtype of the first operand of each matrix product."""
    text = compiled.as_text()
    types = dict(re.findall(r"(%\S+) = (\w+)\[", text))
    return {types[name] for name in re.findall(r"(?: dot|custom-call(?=.*__cublas))\((%[^,]+),", text)}


def compiled_steps(task, mesh, batch_size, tx=None):
    """The trainer's dispatch of four steps. The default is SGD, because our optimizers double the time to compile."""
    tx = tx or optax.sgd(0.1)
    state = _loop.state_shapes(task, tx, mesh)
    batches = _batches.shapes_of(task, mesh, 4, batch_size)
    lowered = _loop.make_steps(task, tx, state).lower(state, batches, np.zeros(4, np.int32), None)
    # Only the Newton-Schulz steps, on blocks of up to 32, take the slow products.
    sides = re.findall(r"HIGHEST.*?tensor<[\dx]*?(\d+)xf32>, tensor<[\dx]*?(\d+)xf32>", text := lowered.as_text())
    assert 2 * len(sides) == text.count("HIGHEST") and np.max(np.int32(sides), initial=0) <= 32
    compiled = lowered.compile()
    # A GPU asks the host after each turn of a loop whose count it does not know.
    assert all("known_trip_count" in loop for loop in re.findall(r" while\(.*", compiled.as_text()))
    return compiled


def language_task(mesh, **changes):
    config = lm.Config(**dict(vocab_size=256, num_layers=2, num_kv_heads=2, context=512) | changes)
    return LanguageTask(config, mesh, Tokens(None, Sequences(np.zeros(9999, np.int32), config.context), None), 8)


@each_gpu
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_step(gpu, name):
    params, tx = {"binary_kernel": jnp.ones((512, 1024)), "bias": jnp.ones(1024)}, OPTIMIZERS[name]()
    compiled = compiled_for(gpu, step_with(tx), params, jax.eval_shape(tx.init, params), params)
    # The small products are in float32. A T4 has no bfloat16, so its large ones are too.
    assert operand_types(compiled) == (
        {"bf16" if gpu == "H100" else "f32", "f32"} if name.startswith("auto") else set()
    )


def test_a_conv_recipes_steps(monkeypatch, tmp_path):
    def compile_instead(task, settings, *_):
        assert "__cudnn$convBackwardFilter" in compiled_steps(task, mesh_of("H100"), settings.batch_size).as_text()
        raise KeyboardInterrupt

    monkeypatch.setattr(_loop, "fit", compile_instead)
    with pytest.raises(KeyboardInterrupt):
        _cli.main(["train", "--recipe", "conv", "--augment", "flip", "shift", "erase", "--out", str(tmp_path)])


@pytest.mark.parametrize(("gpu", "bfloat16"), [("H100", False), ("T4", True)])
def test_a_language_models_steps(gpu, bfloat16):
    assert "f16" in operand_types(compiled_steps(language_task(mesh_of(gpu), bfloat16=bfloat16), mesh_of(gpu), 8))


def test_steps_sharded_over_four_gpus():
    task = language_task(mesh := mesh_of("H100", 4), bfloat16=True, remat=True, group_size=128, context=128)
    compiled = compiled_steps(task, mesh, 8, tx := bo.auto_bamsprod(100, stacked=task.stacked))
    assert "all-gather" in compiled.as_text()
    state = _loop.state_shapes(task, tx, mesh_of("H100"))
    assert compiled.memory_analysis().argument_size_in_bytes < 0.3 * _devices.bytes_per_device(state)


@pytest.mark.parametrize(("gpu", "bfloat16"), [("H100", True), ("T4", False)])
def test_decoding_unpacks_no_kernel(gpu, bfloat16):
    config = lm.Config(vocab_size=256, width=1024, mlp_width=1024, num_layers=2, bfloat16=bfloat16)
    model = nnx.eval_shape(lambda: bnn.pack_weights(lm.Llama(config, rngs=nnx.Rngs(0))))
    (graph, weights), cache = nnx.split(model), jax.eval_shape(model.init_cache)
    compiled = compiled_for(
        gpu, lambda w, *rest: nnx.merge(graph, w).decode(*rest), weights, np.zeros((1, 1), "i"), cache
    )
    assert not re.search(r"f(16|32)\[1024,1024\]", compiled.as_text())


@each_gpu
def test_a_frozen_model(gpu):
    text = compiled_for(gpu, lambda model, x: model(x), bnn.freeze(net(), IMAGES), IMAGES[:1]).as_text()
    assert "popcnt" in text and "__cudnn$conv" in text


@pytest.mark.parametrize(
    ("kernel", "inputs", "rows"),
    [
        ("signs", "signs", 4),
        ("signs", "float32", 2),
        ("ternary", "8 bits", 1),
        ("ternary", "8 bits", 4),
        ("ternary in groups of 256", "float32", 4),
    ],
)
def test_a_few_rows_read_the_words_in_place(kernel, inputs, rows):
    assert gpu_memory.bytes_per_weight(gpu_memory.packed_product("H100", rows, kernel, inputs)) < 0.25


@pytest.mark.parametrize(
    ("gpu", "kernel", "inputs", "rows"),
    [
        ("H100", "signs", "signs", 256),
        ("H100", "ternary", "8 bits", 16),
        ("H100", "ternary in groups of 256", "float32", 256),
        ("T4", "ternary", "float32", 256),
    ],
)
def test_more_rows_unpack_a_part_at_a_time_to_half_precision(gpu, kernel, inputs, rows):
    compiled = gpu_memory.packed_product(gpu, rows, kernel, inputs)
    assert gpu_memory.bytes_per_weight(compiled) < 1.5 and operand_types(compiled) == {"f16"}


def test_attentions_memory_is_linear_in_the_context():
    short, long = (gpu_memory.attention_megabytes("ours", tokens) for tokens in (1024, 4096))
    assert long < 4.5 * short
