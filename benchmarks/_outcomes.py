"""A plugin for `pytest -n`. It logs each test's outcome to the file `$TEST_OUTCOMES`, and skips those that passed."""

import os
from pathlib import Path


def read(path: Path) -> dict[str, str]:
    """Each test's latest outcome."""
    return dict(line.rpartition("\t")[::2] for line in path.read_text("utf-8").splitlines()) if path.exists() else {}


def _write(tests: list[str], outcome: str) -> None:
    with open(os.environ["TEST_OUTCOMES"], "a", encoding="utf-8") as file:
        file.writelines(f"{test}\t{outcome}\n" for test in tests)


def pytest_collection_modifyitems(items: list) -> None:
    earlier = read(Path(os.environ["TEST_OUTCOMES"]))
    items[:] = [item for item in items if earlier.get(item.nodeid) not in ("passed", "skipped")]


def pytest_xdist_node_collection_finished(node: object, ids: list[str]) -> None:
    if node.gateway.id == "gw0":
        _write(ids, "not reached")


def pytest_runtest_logreport(report: object) -> None:
    is_controller = hasattr(report, "node")  # The workers run this hook too.
    if is_controller and (report.when == "call" or not report.passed):
        _write([report.nodeid], report.outcome)
