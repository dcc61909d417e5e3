"""Makes SmolLM2-135M ternary, and distils it from the original."""

from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record
from benchmarks.lm import _runs

FLAGS = "--pretrained", "HuggingFaceTB/SmolLM2-135M", "--no-gguf", "--group-size", 64, "--batch-size", 4, "--steps", 180

if __name__ == "__main__":
    record(RESULTS / "lm_pretrained.json", describe("tokenizers"), {"SmolLM2": lambda: _runs.train("smollm2", *FLAGS)})
