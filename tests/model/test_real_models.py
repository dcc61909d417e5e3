"""Packing and freezing what is more than a chain of layers: right, or refused with the cause."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.helpers import assert_close, assert_equal, normal, signs
from tests.models import Scanned, Wired, call, filled

X, KEY = normal(0, 6, 32), jax.random.key(0)
TERNARY = dict(kernel_quantizer=bo.ternary, input_quantizer=None)
ZEROS = dict(kernel_init=nn.initializers.zeros)  # Flax 0.11 cannot pickle a layer that keeps its default.


def dense(seed=0, **options):
    return bnn.BinaryLinear(32, 32, **options, rngs=nnx.Rngs(seed))


def is_packed(node):
    return isinstance(node, bo.PackedArray)


def decoder():
    attention = bnn.binarize(nnx.MultiHeadAttention(2, 32, decode=True, rngs=nnx.Rngs(0)), **TERNARY)
    attention.init_cache((1, len(X), 32))
    return attention


def test_an_nnx_decoder_matches_the_whole_sequence_and_resumes_from_orbax(tmp_path):
    model = decoder()
    expected = model(X[None], mask=np.tri(len(X))[None, None], decode=False)
    packed = bnn.pack_weights(model)
    first = [call(packed, token) for token in X[:3, None, None]]
    graph, like = nnx.split(nnx.eval_shape(lambda: bnn.pack_weights(decoder())))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "packed", nnx.state(packed))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "packed", like))
    assert_close(np.concatenate(first + [call(restored, token) for token in X[3:, None, None]], 1), expected, 1e-4)
    assert model.cache_index[...] == 0
    with pytest.raises(ValueError, match="keeps state in 'cache.*pack_weights"):
        bnn.freeze(model)(X[:1, None])


def test_a_linen_decoder_matches_the_whole_sequence_after_serialization():
    model = nn.MultiHeadDotProductAttention(2, decode=True)
    model, variables = bln.binarize(model, model.init(KEY, X[None]), X[None], **TERNARY)
    expected = model.clone(decode=False).apply(variables, X[None], mask=np.tri(len(X))[None, None])
    packed, outputs = bln.pack_weights(model, variables, X[None]), []
    assert sum(map(is_packed, jax.tree.leaves(packed, is_packed))) == 4
    packed = serialization.from_bytes(jax.tree.map(jnp.zeros_like, packed), serialization.to_bytes(packed))
    step = jax.jit(functools.partial(model.apply, mutable="cache"))
    for token in X[:, None, None]:
        y, state = step(packed, token)
        packed, outputs = packed | state, [*outputs, y]
    assert_close(np.concatenate(outputs, 1), expected, 1e-4)
    assert bln.summary(model, variables, X[:1, None]).total.real_macs == 4 * 32 * 32
    with pytest.raises(ValueError, match="keeps state in 'cache"):
        bln.freeze(model, variables, X[:1, None])


class Flagged(nnx.Module):
    def __init__(self):
        self.layer, self.norm = dense(**ZEROS), nnx.BatchNorm(32, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        nnx.update(self, filled(nnx.state(self, (nnx.Param, nnx.BatchStat))))

    def __call__(self, x, train=True, *, shift=None, noisy=False):
        x = self.norm(self.layer(x if shift is None else x + shift), use_running_average=not train)
        return self.dropout(x, deterministic=not noisy)


@pytest.mark.slow
def test_settings_become_defaults_and_arrays_do_not(tmp_path):
    model = Flagged()
    frozen = bnn.freeze(model, X, train=False, shift=X[::-1])
    frozen.save(tmp_path / "model.safetensors")
    for each in (frozen, bnn.load(tmp_path / "model.safetensors", model), pickle.loads(pickle.dumps(frozen))):
        assert_close([each(X), each(X, shift=2.0)], [model(X, False), model(X + 2, False)])
    assert_close(bnn.freeze(model, X, False)(X, False), model(X, False))


def test_training_mode_and_randomness_are_refused():
    with pytest.raises(ValueError, match="updates 'norm/mean'.*train=False"):
        bnn.freeze(Flagged(), X)
    with pytest.raises(ValueError, match="draws random numbers.*'dropout"):
        bnn.freeze(Flagged(), X, train=False)(X, noisy=True)
    model = nn.Sequential([bln.BinaryDense(3), nn.BatchNorm(False)])
    with pytest.raises(ValueError, match="in training mode"):
        bln.freeze(model, model.init(KEY, X), X)


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_state_that_one_call_writes_and_another_reads_is_refused(order):
    class Remembers(nnx.Module):
        def __init__(self):
            self.layer, self.memory = dense(), nnx.Variable(jnp.zeros_like(X))

        def __call__(self, x, write):
            if write:
                self.memory[...] = x
            return self.layer(x if write else self.memory[...])

    frozen = bnn.freeze(Remembers())
    frozen(X, write=order[0])
    with pytest.raises(ValueError, match="keeps state in 'memory'"):
        frozen(X, write=order[1])


def test_a_changed_argument_is_refused():
    def wiring(layer, norm, counter):
        counter["calls"] += 1
        return layer(jnp.ones(8))

    with pytest.raises(ValueError, match="changes one of its arguments"):
        bnn.freeze(Wired(wiring), {"calls": jnp.zeros(())})


class TiedHead(nnx.Module):
    def __init__(self):
        self.embed, self.head, self.other = nnx.Embed(32, 32, rngs=nnx.Rngs(0)), dense(), dense(**TERNARY)
        self.again = dense()
        self.head.kernel = self.again.kernel = self.other.kernel = self.embed.embedding

    def __call__(self, tokens):
        return self.other(self.again(self.head(self.embed(tokens)) + 0.5))


def test_tied_kernels_are_packed_once_for_each_use(tmp_path):
    model, tokens = TiedHead(), np.arange(12).reshape(3, 4)
    packed = bnn.pack_weights(model)
    assert packed.head.kernel is packed.again.kernel and model.head.kernel is model.embed.embedding
    assert [is_packed(v[...]) for v in (packed.head.kernel, packed.other.kernel, packed.embed.embedding)] == [
        True,
        True,
        False,
    ]
    bnn.export(packed, tmp_path / "tied.safetensors", tokens)
    assert_close([packed(tokens), bnn.load(tmp_path / "tied.safetensors", model)(tokens)], [model(tokens)] * 2, 1e-4)


def test_a_kernel_that_other_code_reads():
    class Autoencoder(nnx.Module):
        def __init__(self):
            self.first, self.second = dense(), dense(1)

        def __call__(self, x):
            return self.second(self.first(x) + 0.5) @ self.first.kernel[...].T

    model = Autoencoder()
    with pytest.warns(UserWarning, match=r"\['first/binary_kernel'\], so they stay unpacked"):
        frozen = bnn.freeze(model, X)
    assert "second/bits" in frozen.arrays
    assert_close(frozen(X), model(X), 1e-4)
    with pytest.raises(TypeError, match="latent weights are gone"):
        bnn.freeze(model)(X)


def test_linen_wrappers_that_change_a_kernel_leave_it_unpacked():
    def flipped(variables):
        return jax.tree.map(jnp.transpose, variables)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.WeightNorm(bln.BinaryDense(32, **TERNARY), variable_filter={"binary_kernel"})(x)
            x = nn.map_variables(bln.BinaryDense, "params", flipped, flipped, init=self.is_initializing())(
                32, name="mapped"
            )(x)
            return bln.BinaryDense(4, name="plain")(x + 0.5)

    variables = Model().init(KEY, X)
    with pytest.warns(UserWarning, match="stay unpacked"):
        packed = bln.pack_weights(Model(), variables, X)
    assert [name for name, layer in packed["params"].items() if is_packed(layer.get("binary_kernel"))] == ["plain"]
    assert_close(Model().apply(packed, X), Model().apply(variables, X))


def test_linen_methods_are_packed_one_call_at_a_time():
    class Model(nn.Module):
        def setup(self):
            self.encoder, self.decoder = bln.BinaryDense(32), bln.BinaryDense(4)

        def __call__(self, x):
            return self.encoder(x)

        def decode(self, x):
            return self.decoder(self(x))

    variables = Model().init(KEY, X, method="decode")
    with pytest.warns(UserWarning, match=r"does not reach \['decoder'\]"):
        half = bln.pack_weights(Model(), variables, X)
    whole = bln.pack_weights(Model(), half, X, method="decode")
    assert is_packed(whole["params"]["decoder"]["binary_kernel"])
    outputs = [Model().apply(v, X, method="decode") for v in (half, whole)]
    outputs.append(bln.freeze(Model(), whole, X)(X, method="decode"))
    assert_equal(outputs, [Model().apply(variables, X, method="decode")] * 3)


def test_linen_returns_the_collections_that_were_asked_for():
    model = nn.Sequential([bln.BinaryDense(3)])
    variables, options = model.init(KEY, X), dict(capture_intermediates=True)
    assert_equal(bln.freeze(model, variables, X)(X, **options), model.apply(variables, X, **options))


@pytest.mark.slow
def test_a_stack_on_a_later_axis():
    def build(key):
        return bnn.BinaryLinear(32, 32, use_bias=False, kernel_quantizer=bo.scaled_sign, rngs=nnx.Rngs(key))

    layers = nnx.vmap(build, out_axes=1)(jax.random.split(KEY, 3))
    w, packed = np.asarray(layers.kernel[...]), bnn.pack_weights(layers)
    assert_close(packed.kernel[...].unpack(), signs(w) * np.abs(w).mean((0, 2), keepdims=True))
    run = nnx.vmap(lambda layer: layer(X), in_axes=1)
    assert_close(run(packed), run(layers))


@pytest.mark.slow
def test_packing_leaves_a_copy_that_survives_donation():
    model = Scanned(32)
    expected, packed, frozen = model(X), bnn.pack_weights(model), bnn.freeze(model)
    for leaf in jax.tree.leaves(nnx.state(model)):
        leaf.delete()
    assert_close([packed(X), frozen(X), bnn.pack_weights(packed)(X)], [expected] * 3, 1e-4)


def test_a_packed_layer_refuses_another_quantizer():
    packed = bnn.pack_weights(dense())
    packed.kernel_quantizer = bo.ternary
    with pytest.raises(ValueError, match="was packed as"):
        packed(X)


class Small(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.features)(nn.BatchNorm(True)(nn.Dense(32)(x)))


def test_what_pickles_as_a_float_model_pickles_in_every_form():
    def again(value):
        return pickle.loads(pickle.dumps(value))

    real = nnx.Sequential(nnx.Linear(32, 4, **ZEROS, rngs=nnx.Rngs(0)), nnx.Dropout(0.0, rngs=nnx.Rngs(0)))
    nnx.update(real, filled(nnx.state(real, nnx.Param)))
    model = bnn.binarize(again(real), kernel_quantizer=functools.partial(bo.ternary, per_channel=True))
    assert_close([again(form)(X) for form in (model, bnn.pack_weights(model), bnn.freeze(model, X))], [model(X)] * 3)

    linen, variables = bln.binarize(Small(3), Small(3).init(KEY, X), X, where=lambda path, layer: path == "Dense_0")
    linen, variables = bln.binarize(linen, variables, X)
    frozen = bln.freeze(linen, variables, X)
    outputs = frozen(X), again(frozen)(X), again(linen).apply(again(bln.pack_weights(linen, variables, X)), X)
    assert_equal(outputs, [linen.apply(variables, X)] * 3)
    assert isinstance(again(linen), Small)
