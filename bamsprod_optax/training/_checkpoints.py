"""A run's Orbax checkpoints. Each lists its files, so that damage shows and nothing else is ever deleted."""

import contextlib
import hashlib
import json
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp

from bamsprod_optax.training._run import Settings

_LIST, _SCRATCH = "checksums.json", ".bamsprod-saving"
_UNLISTED = "params", "stats", "opt_state", "_CHECKPOINT_METADATA", "commit_success.txt"  # before version 3


class Checkpoint(NamedTuple):
    path: Path
    step: int
    files: list[str]

    def text(self, name: str) -> str | None:
        return (self.path / name).read_text(encoding="utf-8") if name in self.files else None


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
    """Its files."""
    try:
        digests, present = dict(json.loads((path / _LIST).read_bytes())), set(_files(path))
    except (OSError, ValueError, TypeError) as error:
        raise _damaged(path, f"it has no readable {_LIST}; if the folder is your own, move it away") from error
    for name in ("settings.json", *digests):
        if name not in present or _digest(path / name) != digests.get(name):
            raise _damaged(path, f"{name} {'has changed' if name in present else 'is missing'}")
    return [*digests, _LIST]


def latest(folder: Path, settings: Settings) -> Checkpoint | None:
    paths = [path for path in (folder / "checkpoints").glob("[1-9]*") if path.name.isdecimal()]
    if not paths:
        return None
    path = max(paths, key=lambda path: int(path.name))
    if settings.version < 3 and not any((path / name).exists() for name in (_LIST, "settings.json")):
        return Checkpoint(path, int(path.name), [name for name in _files(path) if name.split("/")[0] in _UNLISTED])
    checkpoint = Checkpoint(path, int(path.name), _verified(path))
    if difference := Settings.read(path).difference(settings):
        raise ValueError(f"{path} is from a run {difference}. Move it away, or restore that run's settings.json.")
    if (step := checkpoint.text("step")) != path.name:
        raise ValueError(f"{path} holds step {step}. Give it that name again.")
    return checkpoint


def _checkpointer() -> ocp.Checkpointer:
    return ocp.Checkpointer(ocp.CompositeCheckpointHandler())


def save(folder: Path, settings: Settings, step: int, texts: dict[str, str], **trees: Any) -> Checkpoint:
    """Every process calls it. The checkpoint gets its name only once it is whole."""
    scratch, path = folder.resolve() / "checkpoints" / _SCRATCH, folder / "checkpoints" / str(step)
    items = {name: ocp.args.StandardSave(flat) for name, tree in trees.items() if (flat := _flat(tree))}
    with _checkpointer() as checkpointer:
        checkpointer.save(scratch, args=ocp.args.Composite(**items), force=True)
    if jax.process_index():
        return Checkpoint(path, step, [])
    settings.write(scratch)
    for name, text in (texts | {"step": str(step)}).items():
        (scratch / name).write_text(text, encoding="utf-8")
    for marker in scratch.rglob("commit_success.txt"):  # Orbax writes the folder's absolute path into it.
        marker.write_text("")
    digests = {name: _digest(scratch / name) for name in _files(scratch)}
    (scratch / _LIST).write_text(json.dumps(digests, indent=1))
    scratch.rename(path)
    return Checkpoint(path, step, [*digests, _LIST])


def remove(checkpoint: Checkpoint) -> None:
    """What the user has put beside its files stays."""
    for name in checkpoint.files:
        (checkpoint.path / name).unlink(missing_ok=True)
    for parent in sorted({parent for name in checkpoint.files for parent in Path(name).parents}, reverse=True):
        with contextlib.suppress(OSError):
            (checkpoint.path / parent).rmdir()


def restore(checkpoint: Checkpoint, **trees: Any) -> list[Any]:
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
        return jax.random.wrap_key_data(value, impl=jax.random.key_impl(like)) if _is_key(like) else value

    return [jax.tree.map_with_path(lambda *leaf, name=name: rebuilt(name, *leaf), trees[name]) for name in trees]


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def _flat(tree: Any) -> dict[str, Any]:
    """By path, which does not depend on how a release of Flax boxes variables."""
    return {_name(path): jax.random.key_data(x) if _is_key(x) else x for path, x in jax.tree.leaves_with_path(tree)}
