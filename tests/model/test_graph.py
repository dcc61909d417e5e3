"""JAX's graph structures change between releases, so one module reads them."""

import re
from pathlib import Path

import bamsprod_optax


def test_one_module_reads_jaxprs():
    root, pattern = Path(bamsprod_optax.__file__).parent, r"\.(invars|outvars|eqns|primitive)\b|make_jaxpr|jax\.extend"
    readers = [path.name for path in root.rglob("*.py") if re.search(pattern, path.read_text(encoding="utf-8"))]
    assert readers == ["graph.py"]
