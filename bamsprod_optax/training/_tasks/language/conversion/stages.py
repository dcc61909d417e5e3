"""Runs the stages before distillation. Each shows its progress, and saves its parts so that it can resume."""

import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from tokenizers import Tokenizer
from tqdm.auto import tqdm

from bamsprod_optax import _saving
from bamsprod_optax.lm import Config, _gguf_blocks, _weights
from bamsprod_optax.lm._llama import abstract_model
from bamsprod_optax.training._estimate import Tick, untimed
from bamsprod_optax.training._tasks.language import text
from bamsprod_optax.training._tasks.language.conversion import blocks, samples

SAMPLE_TOKENS = 2**14  # that the pretrained model writes at once
BATCH_TOKENS = 512  # in a batch of the calibration text
BATCHES, ROUNDING_BATCHES, FITTING_STEPS = 64, 32, 128
_FOLDER = ".bamsprod-stages"


class SavedParts:
    """The finished parts of a run's stages. Their names hold a checksum of `settings`, on which they depend."""

    def __init__(self, run: Path, settings: Any):
        self._folder, self._checksum = run / _FOLDER, zlib.crc32(repr(settings).encode())

    def _path(self, name: str) -> Path:
        return self._folder / f"{self._checksum:08x}-{name}.npz"

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def get(self, name: str, shapes: Any, compute: Callable[[], Any]) -> Any:
        """Reads a part, or computes and saves it. Only the first process does so, and all get its result."""
        path, result = self._path(name), jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
        if jax.process_index() == 0:
            if not path.exists():
                leaves = jax.tree.leaves(compute())
                with _saving.replacing(path) as scratch:
                    np.savez(scratch, *leaves)
            try:
                with np.load(path) as saved:
                    result = jax.tree.unflatten(jax.tree.structure(shapes), list(saved.values()))
            except Exception as error:  # NumPy and `zipfile` raise several types.
                raise ValueError(f"{path} is damaged ({error}). Delete it, and it will be made again.") from error
        return jax.device_get(multihost_utils.broadcast_one_to_all(result)) if jax.process_count() > 1 else result

    def remove(self) -> None:
        if jax.process_index() == 0:
            for path in self._folder.glob("*.npz"):
                _saving.delete(path)
            shutil.rmtree(self._folder, ignore_errors=True)


def _progress(title: str, total: int, unit: str) -> tqdm:
    return tqdm(desc=title, total=total, unit=unit, disable=jax.process_index() != 0)


def sample_rows(length: int) -> int:
    """How many sequences of that length the pretrained model writes at once."""
    return max(SAMPLE_TOKENS // length, 1)


def sample_parts(tokens: int, length: int) -> int:
    """How many times it does so, to write at least so many tokens."""
    return -(-tokens // (sample_rows(length) * length))


def sample(
    config: Config, params: Any, tokenizer: Tokenizer, tokens: int, seed: int, saved: SavedParts, tick: Tick = untimed
) -> np.ndarray:
    """At least so many tokens of a model's own text, in rows of its context and one more. Random tokens begin them."""
    rows, length = sample_rows(config.context), config.context
    graph, parts, results = abstract_model(config)[0], sample_parts(tokens, length), []
    shape = jax.ShapeDtypeStruct((rows, length + 1), np.int32)
    params = None if all(saved.has(f"samples-{part}") for part in range(parts)) else jax.device_put(params)
    with _progress("Sampling the original", parts * length, "step") as progress:

        def draw(part: int) -> np.ndarray:
            first = np.random.RandomState([seed, part]).choice(sorted(tokenizer.get_vocab().values()), rows)
            prompts = np.array([[*text.start_tokens(tokenizer), token] for token in first], np.int32)
            key = jax.random.fold_in(jax.random.key(seed), part)
            return samples.continue_prompts(graph, params, prompts, length, key, lambda: (progress.update(), tick(1)))

        for part in range(parts):
            results.append(saved.get(f"samples-{part}", shape, lambda part=part: draw(part)))  # type: ignore[misc]
            progress.update((part + 1) * length - progress.n)
    return np.concatenate(results)


def quantize(
    config: Config, original: Any, batch_of: Callable[[int, int], np.ndarray], saved: SavedParts, tick: Tick = untimed
) -> Any:
    """Turns a float model's parameters into those of `config`, block by block.

    `batch_of(index, sequences)` gives the tokens of a calibration batch. The embeddings and the head are rounded to the
    8 bits of GGUF's `Q8_0`.
    """
    arrays, teachers_config = nnx.to_pure_dict(original), _weights.float_config(config)
    names = [f"block-{index}" for index in range(config.num_layers)]
    exact, rounded = arrays["embed"]["embedding"], _gguf_blocks.round_to_8_bits(arrays["embed"]["embedding"])
    arrays["embed"]["embedding"] = rounded
    if not config.tied:
        arrays["head"]["kernel"] = _gguf_blocks.round_to_8_bits(np.ascontiguousarray(arrays["head"]["kernel"].T)).T
    computes, results = jax.process_index() == 0 and not all(map(saved.has, names)), list[Any]()
    if computes:
        tokens = np.stack([batch_of(index, max(BATCH_TOKENS // config.context, 1)) for index in range(BATCHES)])
        stream, teachers = jnp.asarray(rounded[tokens]), jnp.asarray(exact[tokens])
    with _progress("Rounding and fitting", len(names), "block") as progress:

        def convert() -> dict[str, Any]:
            params = blocks.round_block(config, block, stream[:ROUNDING_BATCHES], teachers[:ROUNDING_BATCHES])
            params, losses = blocks.fit_block(config, params, stream, targets, FITTING_STEPS)
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
                raise FloatingPointError(f"Block {len(results)} is not finite. Check the pretrained model's weights.")
            progress.set_postfix(error=f"{np.sqrt(losses[-8:].mean()):.1%}", refresh=False)
            return blocks.centre_latents(config, params)

        for index, name in enumerate(names):
            block = jax.tree.map(lambda stack, index=index: stack[index], arrays["blocks"])
            targets: Any = blocks.advance(teachers_config, block, teachers) if computes else None
            results.append(saved.get(name, blocks.shapes_of(config), convert))
            if computes:
                stream, teachers = blocks.advance(config, results[-1], stream), targets
            progress.update()
            tick(1)
    return _weights.params_from_dict(config, arrays | {"blocks": jax.tree.map(lambda *x: np.stack(x), *results)})
