"""From a user's float model to a binary one: names, checkpoints, subclasses and adapters."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import core, nnx, traverse_util
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from bamsprod_optax._optim.masks import by_name
from tests.helpers import assert_close, assert_equal, normal, signs

X, KEY = normal(0, 32, 8), jax.random.key(0)
WEIGHTS_ONLY = dict(input_quantizer=None, where=lambda path, _: not path.endswith("3"))
strict = pytest.mark.filterwarnings("error::UserWarning")


def nnx_net(seed=0, **options):
    rngs = nnx.Rngs(seed)
    attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs, **options)
    dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
    return nnx.Sequential(attention, nnx.BatchNorm(8, rngs=rngs), dropout, nnx.Linear(8, 2, rngs=rngs))


def linen_net():
    boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    return nn.Sequential([nn.Dense(8, kernel_init=boxed), nn.LayerNorm(), nn.Dense(8), nn.Dense(2)])


def kernels(tree):
    return jax.tree.map_with_path(lambda path, _: jax.tree_util.DictKey("kernel") in path, tree)


def test_a_mask_by_name_decays_the_same_leaves():
    params = nnx.state(bnn.binarize(nnx_net(), **WEIGHTS_ONLY), nnx.Param)
    params, tx = jax.tree.map(jnp.ones_like, params), optax.add_decayed_weights(1.0, bo.with_float_names(kernels))
    updates = by_name(tx.update(optax.tree.zeros_like(params), tx.init(params), params)[0])
    attention = {f"layers/0/{name}/binary_kernel" for name in ("query", "key", "value", "out")}
    assert {name for name, update in updates.items() if update.any()} == attention | {"layers/3/kernel"}


@pytest.mark.parametrize("container", [dict, core.freeze])
def test_flaxs_path_rules_and_an_optimizers_state(container):
    params = container({"a": {"binary_kernel": X, "b": {"binary_kernel": X, "bias": X}}, "c": {"kernel": X}})
    labels = bo.with_float_names(functools.partial(traverse_util.path_aware_map, lambda path, _: "/".join(path)))
    expected = {"a": {"binary_kernel": "a/kernel", "b": {"binary_kernel": "a/b/kernel", "bias": "a/b/bias"}}}
    assert labels(params) == expected | {"c": {"kernel": "c/kernel"}}
    state = optax.adam(1.0).init(params)
    marks = bo.with_float_names(kernels)(state)
    assert jax.tree.structure(marks) == jax.tree.structure(state) and sum(jax.tree.leaves(marks)) == 6


def test_what_cannot_be_renamed_is_refused():
    for tree in (bnn.BinaryLinear(2, 2, rngs=nnx.Rngs(0)), {"kernel": X, "binary_kernel": X}):
        with pytest.raises(TypeError, match="renames the keys"):
            bo.with_float_names(kernels)(tree)


def test_an_nnx_checkpoint_goes_into_the_binary_model_and_back(tmp_path):
    trained = nnx_net(param_dtype=jnp.bfloat16)
    trained(X)  # It moves the batch statistics.
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "float", nnx.state(trained, nnx.Not(nnx.RngState)))
        checkpointer.wait_until_finished()
        stored = checkpointer.restore(tmp_path / "float")
    model = bnn.binarize(nnx_net(1), kernel_quantizer=bnn.SoftStart(), **WEIGHTS_ONLY)
    nnx.update(model, bo.transfer_weights(stored, nnx.state(model, nnx.Not(nnx.RngState))))
    assert_equal(model.layers[0].value.binary_kernel, trained.layers[0].value.kernel)
    assert_equal(model.layers[1].mean, trained.layers[1].mean)
    assert model.layers[0].value.binary_kernel.dtype == jnp.float32

    graph, shapes = nnx.split(nnx.eval_shape(nnx_net))
    latent = nnx.merge(graph, bo.transfer_weights(nnx.state(model), shapes))
    assert_equal(nnx.state(latent, nnx.Param), nnx.state(trained, nnx.Param))
    quantized = nnx.merge(graph, bo.transfer_weights(nnx.state(bnn.pack_weights(model)), shapes))
    assert_close(quantized(X), model(X), 1e-4)


def test_linen_variables_keep_their_boxes_and_shardings():
    model, variables = linen_net(), linen_net().init(KEY, X)
    binary, expected = bln.binarize(model, variables, X, **WEIGHTS_ONLY)
    split = NamedSharding(Mesh(np.array(jax.devices("cpu")[:2]), "model"), PartitionSpec("model"))
    shapes = jax.eval_shape(binary.init, KEY, X)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=split), shapes)
    loaded = bo.transfer_weights(nn.unbox(variables), shapes)
    assert jax.tree.structure(loaded) == jax.tree.structure(expected)
    assert all(leaf.sharding == split for leaf in jax.tree.leaves(loaded))
    assert_equal(nn.unbox(loaded), nn.unbox(expected))
    assert_equal(nn.unbox(bo.transfer_weights(loaded, variables)), nn.unbox(variables))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"binary_kernel": X, "kernel_quantizer": {"log_scale": X[0]}}, "'kernel_quantizer'.*then `binarize`"),
        ({"binary_kernel": X, "bias": X[0]}, "Only the target has 'bias'"),
        ({}, "Only the source has 'kernel'"),
        ({"binary_kernel": X.T}, r"'kernel' is \(32, 8\) in the source"),
        ({"binary_kernel": X, "kernel": X}, "has both"),
    ],
)
def test_a_transfer_that_would_lose_or_misfit_something_is_refused(target, message):
    with pytest.raises(ValueError, match=message):
        bo.transfer_weights({"kernel": X}, target)


class Doubled(nnx.Linear):
    def __call__(self, x):
        return self.factor() * super().__call__(x) / self.kernel.shape[0]

    def factor(self):
        return 16


class LinenLoRA(nn.Dense):
    @nn.compact
    def __call__(self, x):
        a, b = (
            self.param(name, nn.initializers.ones, shape) for name, shape in (("lora_a", (8, 2)), ("lora_b", (2, 4)))
        )
        return super().__call__(x) + x @ a @ b


@strict
def test_nnx_subclasses_keep_their_own_code():
    options = dict(kernel_init=jax.random.normal, rngs=nnx.Rngs(0))  # Flax 0.11 pickles a layer's initializer.
    lora = nnx.LoRALinear(8, 8, lora_rank=2, b_initializer=nnx.initializers.ones, **options)
    model = bnn.binarize(nnx.Sequential(lora, last := Doubled(8, 3, **options)))
    hidden = signs(X) @ signs(lora.kernel[...]) + X @ np.asarray(lora.lora.lora_a) @ np.ones((2, 8))
    forms = model, *pickle.loads(pickle.dumps((model, bnn.freeze(model, X))))
    assert_equal([form(X) for form in forms], [2 * signs(hidden) @ signs(last.kernel[...])] * 3)
    assert isinstance(model.layers[1], Doubled) and bnn.summary(model, X).total.binary_params == 88


@strict
@pytest.mark.parametrize("nested", [True, False])
def test_linen_subclasses_keep_their_own_code(nested):
    model = nn.Sequential([nn.remat(LinenLoRA)(4)]) if nested else LinenLoRA(4)
    variables = model.init(KEY, X)
    (kernel,) = (leaf for leaf in jax.tree.leaves(variables) if leaf.shape == (8, 4))
    binary, variables = bln.binarize(model, variables, X)
    expected = signs(X) @ signs(kernel) + 2 * X.sum(1, keepdims=True)
    assert_close([binary.apply(variables, X), bln.freeze(binary, variables, X)(X)], [expected] * 2)


class Rewritten(nnx.Linear):
    def __call__(self, x):
        return x @ self.kernel[...]


class Normalized(nnx.Linear):
    def __call__(self, x):
        return super().__call__(x) / jnp.linalg.norm(self.kernel[...])


class Centred(nnx.Linear):
    def __call__(self, x):
        self.kernel[...] -= self.kernel[...].mean()
        return super().__call__(x)


@pytest.mark.parametrize("cls", [Rewritten, Normalized, Centred])
def test_a_subclass_that_computes_with_its_kernel_is_refused(cls):
    with pytest.raises(TypeError, match="its own `__call__`.*would stay real"):
        bnn.binarize(cls(8, 2, rngs=nnx.Rngs(0)))


def test_a_linen_subclass_that_computes_with_its_kernel_is_refused():
    class Own(nn.Dense):
        @nn.compact
        def __call__(self, x):
            return x @ self.param("kernel", self.kernel_init, (8, 2))

    with pytest.raises(TypeError, match="its own `__call__`"):
        bln.binarize(Own(2), Own(2).init(KEY, X), X)


@strict
@pytest.mark.parametrize("prepare", [bnn.pack_weights, nnx.clone])
def test_an_adapter_trains_alone(prepare):
    base = nnx.LoRALinear(8, 4, lora_rank=4, rngs=nnx.Rngs(0))
    model = prepare(bnn.binarize(base, kernel_quantizer=bo.ternary, input_quantizer=None))
    optimizer = nnx.Optimizer(model, optax.chain(bo.auto_bamsprod(100), bo.track_flips()), wrt=nnx.LoRAParam)

    def loss(model):
        return jnp.square(model(X) - base(X)).mean()

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model))

    before = loss(model)
    for _ in range(100):
        step(model, optimizer)
    assert loss(model) < before / 20
    assert "found_factor" in bo.metrics(nnx.state(model, nnx.LoRAParam), optimizer.opt_state)
    assert prepare is bnn.pack_weights or not bnn.diagnose(model, X, opt_state=optimizer)


@pytest.mark.parametrize("tx", [bo.auto_bamsprod(10), bo.bamsprod(0.01), bo.bop(0.01)])
def test_only_part_of_a_model_silences_the_warning(tx, recwarn):
    params = {"base": {"binary_kernel": X}, "head": {"kernel": X}}
    jax.eval_shape(
        optax.partition({"base": optax.set_to_zero(), "head": tx}, {name: name for name in params}).init, params
    )
    jax.eval_shape(tx.init, {"LoRA_0": {"kernel": X}, "head": {"kernel": X}})
    assert not [each for each in recwarn if each.category is UserWarning]
    with pytest.warns(UserWarning, match="No parameter is marked binary"):
        tx.init({"exploration": {"kernel": X}})
