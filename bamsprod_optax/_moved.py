"""Pickles name the module of each class and function in them. This keeps the names of earlier releases readable."""

import importlib
import sys
import types
from typing import Any

_HOMES = {
    "_band": ["_optim.band"],
    "_bop": ["_optim.bop"],
    "_diagnosis": ["_reports.diagnosis"],
    "_masks": ["_optim.masks"],
    "_metrics": ["_optim.metrics"],
    "_optimizers": ["_optim.bamsprod"],
    "_packing": ["_quant.bits"],
    "_quantizers": ["_quant.quantizers", "_quant.encoding"],
    "_summary": ["_reports.summary"],
    "_transforms": ["_optim.transforms", "_optim.projection"],
}
_RENAMED = {"Row": "SummaryRow"}


class _Moved(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        for home in _HOMES[self.__name__.rpartition(".")[2]]:
            module = importlib.import_module(f"{__package__}.{home}")
            if not name.startswith("__") and hasattr(module, _RENAMED.get(name, name)):
                return getattr(module, _RENAMED.get(name, name))
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


sys.modules.update({f"{__package__}.{old}": _Moved(f"{__package__}.{old}") for old in _HOMES})
