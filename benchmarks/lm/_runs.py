"""The King James text, and runs on it."""

import re
import subprocess
import sys
import time
from pathlib import Path

from bamsprod_optax.training._tasks.language.train import _print_score

RUNS = Path(__file__).parents[2] / "runs" / "benchmarks"
FLAGS = {"float": ["--float"], "ternary": ["--weights", "ternary"], "binary": ["--weights", "binary"]}


def bible() -> Path:
    """Debian's `bible-kjv`, a verse to a line, without the references."""
    verses = subprocess.run(["bible", "-f", "gen1:1-rev22:21"], capture_output=True, check=True).stdout.splitlines()
    RUNS.mkdir(parents=True, exist_ok=True)
    (path := RUNS / "kjv.txt").write_bytes(b"".join(verse.split(b" ", 1)[1] + b"\n" for verse in verses))
    return path


def arguments(name: str, *flags: object) -> list[str]:
    return list(map(str, ("train", "--recipe", "lm", "--data", bible(), "--out", RUNS / name, *flags)))


def scores(printed: str) -> dict[str, dict[str, float]]:
    lines = re.findall(r"^(.*): (\S+) bits per byte, perplexity (\S+)$", printed, re.MULTILINE)
    return {title: {"bits_per_byte": float(bits), "perplexity": float(perplexity)} for title, bits, perplexity in lines}


def validation_scores(task: object, params: object, corpus: object) -> dict[str, float]:
    found = _print_score("Validation", "validation", task, params, corpus.validation)
    return {
        name: round(found[f"validation_{name}"], digits) for name, digits in (("bits_per_byte", 4), ("perplexity", 2))
    }


def train(name: str, *flags: object) -> dict:
    """The command, as a user runs it. A run that resumed has no time."""
    resumed, start = (RUNS / name / "checkpoints").exists(), time.perf_counter()
    command = [sys.executable, "-m", "bamsprod_optax.training", *arguments(name, *flags)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds = None if resumed else round(time.perf_counter() - start)
    return {"flags": " ".join(map(str, flags)), "seconds": seconds, **scores(printed)}
