"""How well a model predicts a text."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from bamsprod_optax.lm import _text


def line(title: str, score: Callable[[Any, np.ndarray], float], params: Any, tokenizer: Tokenizer, text: str) -> str:
    """Perplexity is per token, so only bits per byte compare models whose tokenizers differ."""
    tokens = _text.encode(tokenizer, text)
    nats = score(params, tokens)
    bits = nats / math.log(2) / len(text.encode())
    return f"{title}: {bits:.4f} bits per byte, perplexity {np.exp(nats / len(tokens)):.2f}"
