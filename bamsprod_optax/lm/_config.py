"""A language model's shape and arithmetic."""

import dataclasses
from typing import Literal

_SIZES = "vocab_size", "width", "num_layers", "num_heads", "num_kv_heads", "head_dim", "mlp_width", "context"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """What `Llama` is built from. Runs store these fields.

    Attributes:
        vocab_size: The number of tokens.
        width: Of the embeddings and the residual stream.
        num_layers: The number of blocks.
        num_heads: Of queries.
        num_kv_heads: Of keys and values. 0 means `num_heads`.
        head_dim: 0 means `width / num_heads`.
        mlp_width: 0 means `3 * width`.
        context: The most tokens that the model attends to.
        weights: Of the blocks' seven kernels. Unless they are `"float"`, their inputs have 8 bits.
        group_size: The inputs that share a scale. With `None`, each kernel has one scale.
        tied: Whether the embeddings also make the logits.
        rope_theta: The base of the rotary embedding's wavelengths.
        rope_scaling: Llama 3's `factor`, `low_freq_factor`, `high_freq_factor` and original context.
        norm_eps: Of the RMS norms.
        bos_id: The token that stands before a text.
        eos_ids: The tokens that end one.
        bfloat16: Multiply in bfloat16. The parameters, the residual stream and the logits stay float32.
        remat: Recompute each block in the backward pass, to save memory.
    """

    vocab_size: int = 2048
    width: int = 256
    num_layers: int = 4
    num_heads: int = 4
    num_kv_heads: int = 0
    head_dim: int = 0
    mlp_width: int = 0
    context: int = 128
    weights: Literal["ternary", "binary", "float"] = "ternary"
    group_size: int | None = None
    tied: bool = False
    rope_theta: float = 10000.0
    rope_scaling: tuple[float, ...] = ()
    norm_eps: float = 1e-5
    bos_id: int = 0
    eos_ids: tuple[int, ...] = (0,)
    bfloat16: bool = False
    remat: bool = False

    def __post_init__(self) -> None:
        if self.num_heads > 0 and not self.head_dim and self.width % self.num_heads:
            raise ValueError(f"A width of {self.width} does not split into {self.num_heads} heads. Change either.")
        vars(self).update(
            num_kv_heads=self.num_kv_heads or self.num_heads,
            head_dim=self.head_dim or self.width // max(self.num_heads, 1),
            mlp_width=self.mlp_width or 3 * self.width,
            rope_scaling=tuple(self.rope_scaling),
            eos_ids=tuple(self.eos_ids),
        )
        for name in (*_SIZES, *["group_size"] * (self.group_size is not None)):
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise ValueError(f"`{name}` is {size!r}, but must be a positive int.")
        if self.weights not in ("ternary", "binary", "float"):
            raise ValueError(f"`weights` is {self.weights!r}. Choose 'ternary', 'binary' or 'float'.")
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"{self.num_heads} heads cannot share {self.num_kv_heads} key and value heads. Choose a divisor."
            )
        if self.head_dim % 2:
            raise ValueError(f"Each head is {self.head_dim} wide, but RoPE turns pairs. Change the width or the heads.")
        for name, inputs in self._inputs.items():
            if self.group_size and inputs % self.group_size:
                raise ValueError(f"The {name}, {inputs}, is no multiple of the group size, {self.group_size}.")

    @property
    def _inputs(self) -> dict[str, int]:
        """Of the blocks' kernels."""
        return {"width": self.width, "MLP width": self.mlp_width, "heads' total width": self.num_heads * self.head_dim}
