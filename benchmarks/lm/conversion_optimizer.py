"""The conversion of `benchmarks.lm.pretrained`, with `auto_bamsprod` in place of Adam for its distillation."""

from unittest import mock

import jax
import optax

from bamsprod_optax import auto_bamsprod
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.training import _loop
from bamsprod_optax.training._cli import main
from bamsprod_optax.training._tasks.language import train
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record
from benchmarks.lm import _runs
from benchmarks.lm.pretrained import ORIGINAL


def optimizer(settings: Settings, stacked: dict) -> optax.GradientTransformation:
    """As under Adam, the embeddings and the head stay fixed."""

    def is_fixed(params: optax.Params) -> optax.Params:
        return jax.tree.map_with_path(lambda path, _: path[0].key in ("embed", "head"), params)

    return optax.partition({False: auto_bamsprod(settings.steps, stacked=stacked), True: optax.set_to_zero()}, is_fixed)


def distil() -> dict:
    found = {}

    def validate(options: object) -> None:  # The test text is not scored.
        task, params, corpus = train.fit(options)
        found["Validation"] = _runs.validation_scores(task, params, corpus)

    with mock.patch.object(_loop, "make_optimizer", optimizer), mock.patch.object(train, "train", validate):
        main(_runs.arguments("smollm2-auto_bamsprod", "--pretrained", ORIGINAL))
    return found


if __name__ == "__main__":
    record(RESULTS / "lm_conversion_optimizer.json", describe("tokenizers"), {"auto_bamsprod": distil})
