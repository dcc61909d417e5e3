"""The settings that identify a run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from bamsprod_optax import _saving

VERSION = 8
_PHRASES = {"data_checksum": "on other data", "teacher_checksum": "with another teacher, or none"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Saved as `settings.json`. Fields that are not compared may change when a run resumes."""

    recipe: str
    task: str
    data: str = dataclasses.field(compare=False)  # The data may move. Its checksum identifies it.
    data_checksum: int
    steps: int = dataclasses.field(compare=False)
    batch_size: int
    optimizer: str
    learning_rate: float | None
    seed: int
    rate_factor: float = 1.0
    init: str | None = None
    model: str | None = None
    in_float: bool = False
    real_weights: bool = False
    augment: tuple[str, ...] = ()
    teacher_checksum: int | None = None
    version: int = dataclasses.field(default=VERSION, compare=False)  # of the release that began the run
    language: dict[str, Any] | None = None  # a language model's shape and arithmetic

    @classmethod
    def read(cls, folder: Path) -> "Settings":
        """Reads the settings of any version."""
        path = folder / "settings.json"
        if not path.is_file():
            raise FileNotFoundError(f"{folder} holds no run. Name the folder that `bamsprod train` printed.")
        try:
            return cls(**_migrated(json.loads(path.read_bytes())))
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"{path} is damaged, another program's or from a newer release ({error}). "
                "Restore it, use another folder, or upgrade."
            ) from error

    def write(self, folder: Path) -> None:
        _saving.write_text(folder / "settings.json", json.dumps(vars(self), indent=2) + "\n")

    def _compared(self) -> dict[str, Any]:
        fields = {field.name: vars(self)[field.name] for field in dataclasses.fields(self) if field.compare}
        language = fields.pop("language")
        return fields | (language or {})

    def difference(self, other: "Settings") -> str | None:
        """Describes the first setting in which this run differs from `other`, to follow the words "a run"."""
        for name, ours in self._compared().items():
            if ours != (theirs := other._compared().get(name)):
                return _PHRASES.get(name, f"whose {name.replace('_', ' ')} is {ours}, not {theirs}")
        return None


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Adds the fields that earlier versions left implicit."""
    fields: dict[str, Any] = {"version": 2} | stored  # Versions 1 and 2 did not store it.
    if fields["version"] > VERSION:
        raise ValueError(f"its version is {fields['version']}")
    if fields.get("optimizer") == "auto_muon":  # Its state is migrated when the run resumes.
        fields["optimizer"] = "auto_bamsprod"
    implicit = {
        "optimizer": "auto_bamsprod" if fields["learning_rate"] is None else "bamsprod",
        "task": "language" if fields.get("language") else "classification",
        "rate_factor": (fields.get("language") or {}).pop("rate_factor", 1.0),
    }
    return implicit | fields | {"augment": tuple(fields.get("augment", ()))}
