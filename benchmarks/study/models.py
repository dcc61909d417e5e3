"""The study's models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax import scaled_sign, ste_sign, ternary

CONTEXT, CHARACTERS, WORDS, BOOKS = 32, 96, 8000, 66

# With no momentum, one pass over a large batch sets the statistics, so no optimizer is judged on stale ones.
Norm = functools.partial(nnx.BatchNorm, momentum=0.0)


class MLP(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        layers = []
        for inputs, outputs in ((784, 128), (128, 128), (128, 128), (128, 10)):
            quantizer = None if inputs == 784 else ste_sign
            layers.append(bnn.BinaryLinear(inputs, outputs, use_bias=False, input_quantizer=quantizer, rngs=rngs))
            layers.append(Norm(outputs, rngs=rngs))
        self.layers = nnx.Sequential(*layers)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.layers(x.reshape(len(x), -1))


class ConvNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        def block(width: int) -> nnx.Module:
            return nnx.Sequential(
                bnn.BinaryConv(width, width, (3, 3), use_bias=False, rngs=rngs), Norm(width, rngs=rngs)
            )

        self.stem = nnx.Sequential(nnx.Conv(1, 24, (4, 4), 4, use_bias=False, rngs=rngs), Norm(24, rngs=rngs))
        self.blocks = nnx.List([block(24) for _ in range(3)])
        self.head = nnx.Linear(24, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        # Average pooling leaves the real layers too weak to solve the task without the binary ones.
        return self.head(x.mean((1, 2)))


def attend(qkv: jax.Array, heads: int) -> jax.Array:
    q, k, v = jnp.split(qkv.reshape(*qkv.shape[:2], 3 * heads, -1), 3, axis=2)
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*qkv.shape[:2], -1)


def scaled(layer: nnx.Module, x: jax.Array) -> jax.Array:
    return layer(x) / np.sqrt(x.shape[-1])  # A bare sign has no scale of its own.


class SignBlock(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        linear = functools.partial(bnn.BinaryLinear, use_bias=False, input_quantizer=None, rngs=rngs)
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.up, self.down = linear(width, 2 * width), linear(2 * width, width)
        self.norm1, self.norm2 = nnx.RMSNorm(width, rngs=rngs), nnx.RMSNorm(width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + scaled(self.out, attend(scaled(self.qkv, self.norm1(x)), heads=2))
        return x + scaled(self.down, jax.nn.relu(scaled(self.up, self.norm2(x))))


class TernaryBlock(nnx.Module):
    """Its kernels' magnitudes reach the output, unlike a bare sign's."""

    def __init__(self, width: int, rngs: nnx.Rngs):
        options = dict(use_bias=False, kernel_quantizer=ternary, input_quantizer=None, rngs=rngs)
        linear = functools.partial(bnn.BinaryLinear, **options)
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.gate, self.up, self.down = linear(width, 2 * width), linear(width, 2 * width), linear(2 * width, width)
        self.norm1, self.norm2 = nnx.RMSNorm(width, rngs=rngs), nnx.RMSNorm(width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.out(attend(self.qkv(self.norm1(x)), heads=2))
        normed = self.norm2(x)
        return x + self.down(jax.nn.silu(self.gate(normed)) * self.up(normed))


class Transformer(nnx.Module):
    def __init__(self, block: type[nnx.Module], rngs: nnx.Rngs, width: int = 64):
        self.characters, self.positions = nnx.Embed(CHARACTERS, width, rngs=rngs), nnx.Embed(CONTEXT, width, rngs=rngs)
        self.blocks = nnx.Sequential(block(width, rngs), block(width, rngs))
        self.head = nnx.Sequential(nnx.RMSNorm(width, rngs=rngs), nnx.Linear(width, CHARACTERS, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.blocks(self.characters(x) + self.positions(jnp.arange(CONTEXT))))


class MixerBlock(nnx.Module):
    def __init__(self, patches: int, width: int, rngs: nnx.Rngs):
        linear = functools.partial(bnn.BinaryLinear, kernel_quantizer=scaled_sign, rngs=rngs)
        self.across, self.up, self.down = linear(patches, patches), linear(width, 2 * width), linear(2 * width, width)
        self.norm1, self.norm2 = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.across(self.norm1(x).mT).mT
        return x + self.down(self.up(self.norm2(x)))


class Mixer(nnx.Module):
    """An MLP-Mixer on 16 patches, with 1-bit weights and activations, and its blocks stacked for `scan`."""

    def __init__(self, rngs: nnx.Rngs, width: int = 48, depth: int = 3):
        self.stem, self.head = nnx.Linear(49, width, rngs=rngs), nnx.Linear(width, 10, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        keys = jax.random.split(rngs.params(), depth)
        self.stack = nnx.vmap(lambda key: MixerBlock(16, width, nnx.Rngs(key)))(keys)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stem(x.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 49))
        x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.stack)
        return self.head(self.norm(x.mean(1)))


class GRU(nnx.Module):
    """A recurrent language model, whose 1-bit state kernel is used again at every position."""

    def __init__(self, rngs: nnx.Rngs, width: int = 96):
        linear = functools.partial(bnn.BinaryLinear, input_quantizer=None, rngs=rngs)
        self.characters = nnx.Embed(CHARACTERS, 32, embedding_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.inputs, self.state = linear(32, 3 * width), linear(width, 3 * width, use_bias=False)
        self.head = nnx.Linear(width, CHARACTERS, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        def cell(h: jax.Array, x: jax.Array, layer: nnx.Module) -> tuple[jax.Array, jax.Array]:
            (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = jnp.split(x, 3, -1), jnp.split(scaled(layer, h), 3, -1)
            keep = jax.nn.sigmoid(x_keep + h_keep)
            h = keep * h + (1 - keep) * jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
            return h, h

        start = jnp.zeros((len(x), self.state.in_features))
        scan = nnx.scan(cell, in_axes=(nnx.Carry, 1, None), out_axes=(nnx.Carry, 1))
        return self.head(scan(start, scaled(self.inputs, self.characters(x)), self.state)[1])


class BagOfWords(nnx.Module):
    """A text classifier whose word embedding holds nearly all of its parameters. Word 0 is padding."""

    def __init__(self, rngs: nnx.Rngs, width: int = 32):
        self.words = nnx.Embed(WORDS, width, rngs=rngs)
        self.layers = nnx.Sequential(
            bnn.BinaryLinear(width, 128, input_quantizer=None, use_bias=False, rngs=rngs),
            nnx.LayerNorm(128, rngs=rngs),
            nnx.relu,
            nnx.Linear(128, BOOKS, rngs=rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.layers(self.words(x).mean(1, where=x[..., None] > 0))


class Autoencoder(nnx.Module):
    """A regression with 784 outputs, through 1-bit scaled kernels and a narrow real code."""

    def __init__(self, rngs: nnx.Rngs):
        linear = functools.partial(bnn.BinaryLinear, kernel_quantizer=scaled_sign, input_quantizer=None, rngs=rngs)
        self.encoder = nnx.Sequential(linear(784, 96), nnx.LayerNorm(96, rngs=rngs), nnx.gelu, linear(96, 24))
        self.decoder = nnx.Sequential(linear(24, 96), nnx.LayerNorm(96, rngs=rngs), nnx.gelu, linear(96, 784))

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.tanh(self.decoder(self.encoder(x.reshape(len(x), -1)))).reshape(x.shape)


class TemporalConvNet(nnx.Module):
    """A language model of dilated causal 1-D convolutions, ternary, whose embedding also makes the logits."""

    def __init__(self, rngs: nnx.Rngs, width: int = 64):
        def block(dilation: int) -> nnx.Module:
            options = dict(kernel_quantizer=ternary, input_quantizer=None, kernel_dilation=dilation, padding="CAUSAL")
            conv = bnn.BinaryConv(width, width, (3,), rngs=rngs, **options)
            return nnx.Sequential(nnx.RMSNorm(width, rngs=rngs), conv, nnx.relu)

        self.characters, self.norm = nnx.Embed(CHARACTERS, width, rngs=rngs), nnx.RMSNorm(width, rngs=rngs)
        self.blocks = nnx.List([block(dilation) for dilation in (1, 2, 4)])

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.characters(x)
        for block in self.blocks:
            x = x + block(x)
        return self.characters.attend(self.norm(x))


class EncoderBlock(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, keep_rngs=False, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 2 * width, rngs=rngs), nnx.Linear(2 * width, width, rngs=rngs)
        self.norm1, self.norm2 = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.norm1(x))
        return x + self.down(nnx.relu(self.up(self.norm2(x))))


class VisionTransformer(nnx.Module):
    """Flax's own attention, made 1-bit by `binarize`, in a scanned stack of which no optimizer is told."""

    def __init__(self, rngs: nnx.Rngs, width: int = 48, depth: int = 2):
        def block(key: jax.Array) -> nnx.Module:
            return bnn.binarize(EncoderBlock(width, nnx.Rngs(key)), kernel_quantizer=scaled_sign, input_quantizer=None)

        self.stem, self.head = nnx.Linear(112, width, rngs=rngs), nnx.Linear(width, 10, rngs=rngs)
        self.positions = nnx.Param(0.02 * jax.random.normal(rngs.params(), (1, 7, width)))
        self.stack = nnx.vmap(block)(jax.random.split(rngs.params(), depth))
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stem(x.reshape(-1, 7, 112)) + self.positions[...]  # A token is four rows of pixels.
        x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.stack)
        return self.head(self.norm(x.mean(1)))


class GatedBlock(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        linear = functools.partial(bnn.BinaryLinear, kernel_quantizer=scaled_sign, input_quantizer=None, rngs=rngs)
        self.up, self.down = linear(width, 4 * width), linear(2 * width, width)
        self.norm1, self.norm2 = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(2 * width, rngs=rngs)
        self.across = nnx.Param(1e-3 * jax.random.normal(rngs.params(), (CONTEXT, CONTEXT)))

    def __call__(self, x: jax.Array) -> jax.Array:
        values, gates = jnp.split(jax.nn.gelu(self.up(self.norm1(x))), 2, -1)
        return x + self.down(values * (1 + jnp.tril(self.across[...]) @ self.norm2(gates)))


class GatedMLP(nnx.Module):
    """A causal gMLP (Liu et al., arXiv:2105.08050): a language model that mixes positions without attention."""

    def __init__(self, rngs: nnx.Rngs, width: int = 40):
        self.layers = nnx.Sequential(
            nnx.Embed(CHARACTERS, width, rngs=rngs),
            *(GatedBlock(width, rngs) for _ in range(2)),
            nnx.LayerNorm(width, rngs=rngs),
            nnx.Linear(width, CHARACTERS, rngs=rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.layers(x)


class LSTM(nnx.Module):
    """Flax's own cell, made ternary by `binarize`. It classifies a picture after reading two rows at a time."""

    def __init__(self, rngs: nnx.Rngs, width: int = 64):
        cell = nnx.OptimizedLSTMCell(56, width, rngs=rngs)
        self.cell = bnn.binarize(cell, kernel_quantizer=ternary, input_quantizer=None)
        self.head = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        start = jnp.zeros((len(x), self.head.in_features))
        scan = nnx.scan(lambda carry, x, cell: cell(carry, x)[0], in_axes=(nnx.Carry, 1, None), out_axes=nnx.Carry)
        return self.head(scan((start, start), x.reshape(-1, 14, 56), self.cell)[1])


class Denoiser(nnx.Module):
    """A U-shaped MLP whose inner layers have 1-bit weights and activations, and read the skipped features too."""

    def __init__(self, rngs: nnx.Rngs, width: int = 128):
        def block(inputs: int, outputs: int) -> nnx.Module:
            linear = bnn.BinaryLinear(inputs, outputs, kernel_quantizer=scaled_sign, rngs=rngs)
            return nnx.Sequential(Norm(inputs, rngs=rngs), linear)

        self.stem, self.down = nnx.Linear(196, width, rngs=rngs), block(width, width // 2)
        self.middle, self.up = block(width // 2, width // 2), block(width, width)
        self.head = nnx.Linear(2 * width, 196, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        inner = self.down(outer := self.stem(x.reshape(len(x), -1)))
        features = self.up(jnp.hstack([inner, self.middle(inner)]))
        return jnp.tanh(self.head(jnp.hstack([outer, features]))).reshape(x.shape)


class MixtureOfExperts(nnx.Module):
    """A language model of the last six characters. A router picks two of its six ternary experts for each."""

    def __init__(self, rngs: nnx.Rngs, width: int = 64, experts: int = 6):
        def expert(key: jax.Array) -> nnx.Module:
            options = dict(kernel_quantizer=ternary, input_quantizer=None, rngs=nnx.Rngs(key))
            return nnx.Sequential(
                bnn.BinaryLinear(width, width, **options), nnx.gelu, bnn.BinaryLinear(width, width, **options)
            )

        self.characters = nnx.Embed(CHARACTERS, 16, rngs=rngs)
        self.stem = nnx.Sequential(nnx.Linear(6 * 16, width, rngs=rngs), nnx.RMSNorm(width, rngs=rngs))
        self.router = nnx.Linear(width, experts, rngs=rngs)
        self.experts = nnx.vmap(expert)(jax.random.split(rngs.params(), experts))
        self.head = nnx.Sequential(nnx.RMSNorm(width, rngs=rngs), nnx.Linear(width, CHARACTERS, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        padded = jnp.pad(self.characters(x), ((0, 0), (5, 0), (0, 0)))
        x = self.stem(jnp.concatenate([padded[:, shift : shift + CONTEXT] for shift in range(6)], -1))
        logits = self.router(x)
        gates = jax.nn.softmax(logits, where=logits >= jax.lax.top_k(logits, 2)[0][..., 1:])
        outputs = nnx.vmap(lambda expert, x: expert(x), in_axes=(0, None))(self.experts, x)
        return self.head(x + jnp.einsum("bte,ebtw->btw", gates, outputs))
