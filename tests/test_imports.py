"""Who may import what."""

import re
from pathlib import Path

import bamsprod_optax
from tests.helpers import finish, start


def test_the_layers_load_no_writer():
    loaded = finish(start("-c", "import sys, bamsprod_optax.nnx, bamsprod_optax.linen; print(*sys.modules)"))
    assert "_deploy.export" in loaded and not re.search(r"_deploy\.(c|onnx|dataflow|stablehlo)\b", loaded)


def test_the_command_uses_the_models_tools_by_their_public_names():
    text = "".join(path.read_text("utf-8") for path in Path(bamsprod_optax.__file__).parent.glob("training/**/*.py"))
    private = set(re.findall(r"bamsprod_optax(?:\.nnx|\.linen)?(?:\.| import )(_\w+)", text))
    assert private == {"_checks", "_runs", "_saving"}  # Plumbing that the command and `lm` have in common.
