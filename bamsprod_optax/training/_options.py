"""The flags of `bamsprod train`, and the settings of the run that they begin or resume."""

import dataclasses
from pathlib import Path
from typing import Any

import jax

from bamsprod_optax._runs.checkpoints import Checkpoint
from bamsprod_optax._runs.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class SupervisedOptions:
    task: str | None = None
    label: str | None = None
    ignore: list[str] | None = None
    categorical: list[str] | None = None
    keep: list[str] | None = None
    ignore_label: list[str] | None = None
    decimal: str | None = None
    size: tuple[int, int] | None = None
    class_depth: int | None = None
    augment: list[str] | None = None
    model: str | None = None
    real_weights: bool = False
    teacher: Path | None = None
    teacher_model: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageOptions:
    weights: str | None = None
    group_size: int | None = None
    width: int | None = None
    num_layers: int | None = None
    num_heads: int | None = None
    num_kv_heads: int | None = None
    mlp_width: int | None = None
    vocab_size: int | None = None
    context: int | None = None
    pretrained: str | None = None
    bfloat16: bool = False
    remat: bool = False
    no_gguf: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """`None` stands for a flag that was left out."""

    data: str
    out: Path | None = None
    recipe: str | None = None
    in_float: bool = False
    init: Path | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    rate_factor: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    seed: int = 0
    dry_run: bool = False
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None
    supervised: SupervisedOptions = SupervisedOptions()
    language: LanguageOptions = LanguageOptions()

    @property
    def folder(self) -> Path:
        model, weights = self.supervised.model, self.language.weights
        name = model.rpartition(":")[2] if model else self.recipe or "small"
        kind = "-float" if self.in_float else "-binary" * (weights == "binary")
        kind += "-real-weights" * self.supervised.real_weights
        kind += f"-{self.optimizer}" if self.optimizer not in (None, "auto_bamsprod") else ""
        return self.out or Path("runs") / f"{name}-{Path(self.data).stem}{kind}"

    def settings(
        self,
        checkpoint: Checkpoint | None,
        steps: int,
        batch_size: int,
        default_optimizer: str = "auto_bamsprod",
        **fields: Any,
    ) -> Settings:
        """Completes a task's `fields` and defaults. It raises if they are not those of the run to resume."""
        saved = checkpoint and checkpoint.settings
        optimizer, rate = self.optimizer or (None if self.learning_rate is None else "bamsprod"), self.learning_rate
        if saved and optimizer in (None, saved.optimizer) and rate is None:
            optimizer, rate = saved.optimizer, saved.learning_rate
        settings = Settings(
            steps=self.steps or max(steps, saved.steps if saved else 0),
            batch_size=self.batch_size or batch_size,
            optimizer=optimizer or default_optimizer,
            learning_rate=rate,
            rate_factor=self.rate_factor or 1.0,
            seed=self.seed,
            init=str(self.init) if self.init else None,
            in_float=self.in_float and not fields.get("language"),  # A language model stores its `weights`.
            **fields,
        )
        is_automatic = settings.optimizer.startswith("auto")
        if (rate is not None and is_automatic) or (self.rate_factor and not is_automatic):
            raise ValueError(
                "--rate-factor is for the default optimizers, and --learning-rate for the others. Pass only the one "
                f"for `{settings.optimizer}`."
            )
        if settings.batch_size % (devices := len(jax.devices())):
            raise ValueError(f"--batch-size must be a multiple of the {devices} devices, not {settings.batch_size}.")
        if not saved:
            return settings
        if settings.steps < saved.steps:
            raise different_run(self.folder, f"of {saved.steps} steps, which can be made longer but not shorter")
        if difference := saved.difference(settings):
            raise different_run(self.folder, difference)
        return dataclasses.replace(settings, version=saved.version)


def different_run(folder: Path, difference: str) -> ValueError:
    return ValueError(f"{folder} holds a run {difference}. Repeat its settings to resume it, or choose another --out.")
