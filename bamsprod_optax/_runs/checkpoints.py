"""A run's Orbax checkpoints. Each lists its files, so that damage shows and nothing else is ever deleted.

Orbax's `CheckpointManager` is not used: it deletes an old step's whole folder, with whatever a user has put there, and
it names a step before the list of checksums can be added.
"""

import contextlib
import dataclasses
import hashlib
import json
import shutil
import textwrap
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp

from bamsprod_optax import _saving
from bamsprod_optax._runs.settings import Settings

_LIST, _SCRATCH = "checksums.json", ".bamsprod-saving"
_UNLISTED = "params", "stats", "opt_state", "_CHECKPOINT_METADATA", "commit_success.txt"  # before version 3


class Checkpoint(NamedTuple):
    path: Path
    step: int
    files: list[str]
    settings: Settings

    def text(self, name: str) -> str | None:
        """The contents of one of its text files, if it has that file."""
        return (self.path / name).read_text(encoding="utf-8") if name in self.files else None

    def has_tree(self, name: str) -> bool:
        return any(file.startswith(f"{name}/") for file in self.files)


def _damaged(path: Path, cause: object) -> ValueError:
    return ValueError(
        f"The checkpoint in {path} is damaged or incomplete ({cause}). "
        "Copy the run again, or train afresh with another --out."
    )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files(path: Path) -> list[str]:
    return sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())


def _verified(path: Path) -> list[str]:
    """Verifies the checksums and returns the file names."""
    try:
        digests, present = dict(json.loads((path / _LIST).read_bytes())), set(_files(path))
    except (OSError, ValueError, TypeError) as error:
        raise _damaged(path, f"it has no readable {_LIST}; if the folder is your own, move it away") from error
    for name in ("settings.json", *digests):
        if name not in present or _digest(path / name) != digests.get(name):
            raise _damaged(path, f"{name} {'has changed' if name in present else 'is missing'}")
    return [*digests, _LIST]


def latest(folder: Path) -> Checkpoint | None:
    """The run's last checkpoint, verified, or `None` if the folder has none."""
    paths = [path for path in (folder / "checkpoints").glob("[1-9]*") if path.name.isdecimal()]
    if not paths:
        return None
    path, settings = max(paths, key=lambda path: int(path.name)), Settings.read(folder)
    if settings.version < 3 and not any((path / name).exists() for name in (_LIST, "settings.json")):
        files = [name for name in _files(path) if name.split("/")[0] in _UNLISTED]
        return Checkpoint(path, int(path.name), files, settings)
    files, own = _verified(path), Settings.read(path)
    if difference := own.difference(settings):
        raise ValueError(f"{path} is from a run {difference}. Move it away, or restore that run's settings.json.")
    checkpoint = Checkpoint(path, int(path.name), files, dataclasses.replace(settings, steps=own.steps))
    if (step := checkpoint.text("step")) != path.name:
        raise ValueError(f"{path} holds step {step}. Give it that name again.")
    return checkpoint


def for_inference(folder: Path) -> Checkpoint:
    """The run's last checkpoint, which must exist. It warns if the run is unfinished."""
    Settings.read(folder)
    if (checkpoint := latest(folder)) is None:
        raise FileNotFoundError(f"{folder} has no checkpoint yet. Run its `bamsprod train` command again.")
    if checkpoint.step < (steps := checkpoint.settings.steps):
        warnings.warn(f"the run in {folder} is unfinished: this is step {checkpoint.step} of {steps}.", stacklevel=2)
    return checkpoint


def check_free_space(folder: Path, trees: Any) -> None:
    """Raises unless the disk has room for a checkpoint of these arrays."""
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trees))
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"The disk is too full: a checkpoint takes {size / 1e6:,.1f} MB, and {folder} has {free / 1e6:,.1f} MB "
            "free. Free some space and repeat the command, or choose another --out."
        )


def _checkpointer() -> ocp.Checkpointer:
    return ocp.Checkpointer(ocp.CompositeCheckpointHandler())


def _add_texts_and_checksums(path: Path, texts: dict[str, str]) -> list[str]:
    """Completes a folder that Orbax wrote, and returns its file names."""
    for name, text in texts.items():
        (path / name).write_text(text, encoding="utf-8")
    for marker in path.rglob("commit_success.txt"):  # Orbax writes the folder's absolute path into it.
        marker.write_text("")
    digests = {name: _digest(path / name) for name in _files(path)}
    (path / _LIST).write_text(json.dumps(digests, indent=1))
    return [*digests, _LIST]


def save(folder: Path, settings: Settings, step: int, texts: dict[str, str], **trees: Any) -> Checkpoint:
    """Saves trees of arrays and text files. Every process calls it. The folder gets its name only once it is whole."""
    scratch, path = folder.resolve() / "checkpoints" / _SCRATCH, folder / "checkpoints" / str(step)
    items = {name: ocp.args.StandardSave(flat) for name, tree in trees.items() if (flat := _flat(tree))}
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(scratch, args=ocp.args.Composite(**items), force=True)
        if jax.process_index():
            return Checkpoint(path, step, [], settings)
        settings.write(scratch)
        files = _add_texts_and_checksums(scratch, texts | {"step": str(step)})
    except Exception:  # On a full disk, the part that was written must not take what room is left.
        for partial in scratch.parent.glob(f"{_SCRATCH}*"):
            shutil.rmtree(partial, ignore_errors=True)
        raise
    scratch.rename(path)
    settings.write(folder)
    return Checkpoint(path, step, files, settings)


def remove(checkpoint: Checkpoint) -> None:
    """Deletes a checkpoint's own files. What the user has put beside them stays."""
    for name in checkpoint.files:
        _saving.delete(checkpoint.path / name)
    for parent in sorted({parent for name in checkpoint.files for parent in Path(name).parents}, reverse=True):
        with contextlib.suppress(OSError):
            (checkpoint.path / parent).rmdir()


def on_one_device(tree: Any) -> Any:
    """The shapes of a tree's arrays, for `restore` to read onto this process's first device."""
    sharding = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def restore(checkpoint: Checkpoint, **trees: Any) -> list[Any]:
    """Returns the saved trees of these names. Each argument gives the shapes and shardings of one."""
    targets = {name: _flat(tree) for name, tree in trees.items()}
    items = {name: ocp.args.StandardRestore(target) for name, target in targets.items() if target}
    try:
        with _checkpointer() as checkpointer:
            saved = checkpointer.restore(checkpoint.path.resolve(), args=ocp.args.Composite(**items))
    except Exception as error:  # Orbax raises the base class for a short file.
        cause = textwrap.shorten(str(error.__cause__ or error), 200)
        if _LIST in checkpoint.files:
            raise ValueError(
                f"The checkpoint in {checkpoint.path} is whole, but does not fit the model ({cause}). "
                "Build the model as it was then."
            ) from error
        raise _damaged(checkpoint.path, cause) from error

    def rebuilt(name: str, path: Any, like: Any) -> jax.Array:
        value = saved[name][_name(path)]
        return jax.random.wrap_key_data(value, impl=_key_impl(like)) if _is_key(like) else value

    return [jax.tree.map_with_path(lambda *leaf, name=name: rebuilt(name, *leaf), trees[name]) for name in trees]


def stored_shapes(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """The shapes of a saved tree's arrays by path, for `restore` to read them whatever their structure."""
    try:
        with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
            tree = checkpointer.metadata(checkpoint.path.resolve() / name).item_metadata.tree
    except Exception as error:  # Orbax raises the base class for a short file.
        raise _damaged(checkpoint.path, textwrap.shorten(str(error), 200)) from error
    return {path: jax.ShapeDtypeStruct(array.shape, array.dtype) for path, array in tree.items()}


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _key_impl(like: Any) -> Any:
    """`jax.random.key_impl`, which takes a tracer but no shape."""
    found: list[Any] = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), like)
    return found[0]


def _key_data(key: Any) -> Any:
    """The integers of a random key, or their shape."""
    if isinstance(key, jax.Array):
        return jax.random.key_data(key)
    like = jax.eval_shape(jax.random.key_data, key)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=key.sharding)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def _flat(tree: Any) -> dict[str, Any]:
    """The arrays by path, which does not depend on how a release of Flax boxes variables."""
    return {_name(path): _key_data(x) if _is_key(x) else x for path, x in jax.tree.leaves_with_path(tree)}
