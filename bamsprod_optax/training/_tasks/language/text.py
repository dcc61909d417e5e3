"""From a text file to tokens."""

import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"
LEAST_VOCABULARY = 257  # Every byte, and `END`.
_LONGEST_TOKEN = 16  # bytes
_MOST_HELD_OUT = 100_000  # characters, for validation and for the test
_PIECE = 2**18  # characters that are encoded at once. The tokenizer needs about a hundred bytes for each.
_WORDS_END = re.compile(r"(?<=\S)\s")


class Corpus(NamedTuple):
    train: str
    validation: str
    test: str


def read(path: Path) -> str:
    """Reads a text file, without its byte-order mark or Windows' line ends."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. A language model reads one text file: pass it as --data.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is UTF-16 or not text. Save it as UTF-8, without them.")
    return text


def checksum(text: str) -> int:
    return zlib.crc32(text.encode())


def split(text: str) -> Corpus:
    """Splits a text: its last twentieth is test data, and the one before that validation data."""
    held = min(len(text) // 20, _MOST_HELD_OUT)
    first, second = len(text) - 2 * held, len(text) - held
    return Corpus(text[:first], text[first:second], text[second:])


def check_length(text: str, context: int, path: Path, longest_token: int = 0) -> None:
    """Raises unless the text's training part fills one window, even with the longest tokens."""
    needed = max(longest_token, _LONGEST_TOKEN) * (context + 1) * 10 // 9 + 1
    if len(text) < needed:
        raise ValueError(
            f"{path} has {len(text):,} characters, and a context of {context} tokens needs at least {needed:,}. "
            "Add text, or lower --context."
        )


def _pieces(text: str) -> Iterator[str]:
    """Yields the text in pieces. Each ends at a nearby end of a word if there is one, so that no token is cut."""
    start = 0
    while start < len(text):
        found = _WORDS_END.search(text, start + _PIECE, start + 2 * _PIECE)
        stop = found.start() if found else start + 2 * _PIECE
        yield text[start:stop]
        start = stop


def train_tokenizer(text: str, size: int) -> Tokenizer:
    """GPT-2's byte-level BPE, which encodes any text and which llama.cpp knows. A short text gives fewer tokens."""
    if size < LEAST_VOCABULARY:
        raise ValueError(f"--vocab-size must be at least {LEAST_VOCABULARY}: every byte, and the end of a text.")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=_LONGEST_TOKEN,
        show_progress=False,
    )
    tokenizer.train_from_iterator((part for piece in _pieces(text) for part in piece.split(END)), trainer)
    return tokenizer


def encode(tokenizer: Tokenizer, text: str) -> np.ndarray:
    parts = (np.array(tokenizer.encode(piece, add_special_tokens=False).ids, np.int32) for piece in _pieces(text))
    return np.concatenate([np.zeros(0, np.int32), *parts])
