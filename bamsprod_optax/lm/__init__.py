"""Llama-shaped language models with ternary or 1-bit weights. They need the `lm` extra."""

from bamsprod_optax._checks import optional_import

for _module in ("tokenizers", "gguf", "huggingface_hub"):
    optional_import(_module, "lm")

from bamsprod_optax.lm._config import Config  # noqa: E402
from bamsprod_optax.lm._files import export, load  # noqa: E402
from bamsprod_optax.lm._generation import generate  # noqa: E402
from bamsprod_optax.lm._llama import Llama  # noqa: E402

__all__ = ["Config", "Llama", "export", "generate", "load"]
