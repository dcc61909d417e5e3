import time
from unittest import mock

import numpy as np
import pytest

from benchmarks import accelerator, report
from benchmarks.cifar import compare
from benchmarks.cifar.report import first_reached, seconds_to_goal
from benchmarks.study import analysis, run
from benchmarks.study.rivals import ADAM, OURS, START
from benchmarks.study.tasks import TASKS
from tests.helpers import normal


def test_the_published_tables_come_from_the_raw_results():
    blocks, text = report.blocks(), "".join(page.read_text(encoding="utf-8") for page in report.PAGES)
    assert [name for name, block in blocks.items() if block not in text] == []
    assert report.filled(text, blocks) == text


def test_statistics_by_hand():
    assert analysis.interval(np.array([1.0, 2.0, 3.0])) == pytest.approx((2, 4.303 / 3**0.5), abs=1e-3)
    losses = {(ADAM, 1000): [2, 3], (OURS, 1000): [1, 1], (OURS, 250): [3, 3]}
    records = [
        dict(task="t", optimizer=name, steps=steps, variant="plain", seed=seed, loss=[0, *values][seed])
        for (name, steps), values in losses.items()
        for seed in (2, 0, 1)
    ]
    found = analysis.Outcomes(records, "t", TASKS["1-bit LM"])
    assert found.gain((OURS, 1000), (ADAM, 1000)).tolist() == [1, 2]
    assert found.speed_up(1000) == (pytest.approx(4**0.75), "")  # Adam's 2.5 lies a quarter of the way from 3 to 1.
    slower = [record | {"loss": 9} if record["optimizer"] == OURS else record for record in records]
    assert analysis.Outcomes(slower, "t", TASKS["1-bit LM"]).speed_up(1000) == (0.25, "not reached: ")


@pytest.mark.parametrize(("rounds", "rate", "b1"), [(0, 0.01, 0.8), (2, 0.04, 0.7), (9, 0.08, 0.5)])
def test_the_search_climbs_within_its_budget(rounds, rate, b1):
    merits = mock.Mock(side_effect=lambda trials: [-abs(np.log(x["rate"] / 0.08)) - abs(x["b1"] - 0.5) for x in trials])
    assert run.search(merits, START, rounds) == START | {"rate": rate, "b1": b1}
    assert merits.call_count == rounds


@pytest.mark.slow
def test_a_tiny_study_resumes(tmp_path, monkeypatch):
    images = normal(0, 96, 28, 28, 1)
    examples = images, (images.sum((1, 2, 3)) > 0).astype(np.int32)
    task = TASKS["MLP"]._replace(data=lambda: (examples,) * 3, budgets=(40,), batch=48, sample=96, soft_start=False)
    monkeypatch.setattr(run, "TEST_SEEDS", range(1, 3))
    monkeypatch.setitem(run.RIVALS, ADAM, run.RIVALS[ADAM]._replace(rounds=(1,)))
    run.run(path := tmp_path / "study.jsonl", {"tiny": task}, [ADAM, OURS])
    whole = run.read(path)
    path.write_text(path.read_text()[:-20])
    run.run(path, {"tiny": task}, [ADAM, OURS])
    assert run.read(path) == whole and all(record["commit"] is not None for record in whole)
    found = analysis.Outcomes(whole, "tiny", task)
    assert min(found.scores(name, 40).min() for name in (ADAM, OURS)) > 80  # Chance is 50.


def test_a_curve_reaches_a_level_where_it_first_crosses_it():
    curve = np.array([[100, 2, 30], [200, 4, 50], [300, 6, 40], [400, 8, 60]])
    assert first_reached(curve, 45).tolist() == [175, 3.5]
    assert first_reached(curve, 20).tolist() == [50, 1]
    assert np.isnan(first_reached(curve, 61)).all()
    assert seconds_to_goal([[1, 10, 60], [2, 100, 68], [8, 400, 72], [9, 900, 80]]) == pytest.approx(200)


def test_the_cifar_comparison_scores_the_best_trial_and_resumes(tmp_path):
    def train(data, build, optimizer, rate, seed, steps, points):
        assert ("test" in data) == (seed > 0)
        return {"curve": [[steps, 1.0, -abs(np.log(rate / 0.025))]]}

    with mock.patch.object(compare, "train", side_effect=train) as calls:
        for _ in range(2):
            compare.compare(tmp_path / "cifar.jsonl", ("train", "validation", "test"), "adam")
    records = run.read(tmp_path / "cifar.jsonl")
    assert calls.call_count == len(records) <= compare.TRIALS + compare.SEEDS
    assert [(record["seed"], record["rate"]) for record in records[-3:]] == [(1, 0.025), (2, 0.025), (3, 0.025)]


def test_the_accelerators_stages_are_saved_as_they_end_and_resume(tmp_path):
    path, header = tmp_path / "stages.json", {"machine": "a card", "commit": "abc"}
    first = mock.Mock(return_value={"status": 0, "result": "fine"})
    second = mock.Mock(side_effect=[KeyboardInterrupt, *[{"status": 1, "result": "2 failed"}] * 2])
    with pytest.raises(KeyboardInterrupt):
        accelerator.run_stages(path, header, {"first": first, "second": second})
    accelerator.run_stages(path, header, {"first": first, "second": second})
    assert first.call_count == 1 and "| second | **failed** | 2 failed | 0 |" in report.stages(path)
    accelerator.run_stages(path, header | {"commit": "def"}, {"first": first, "second": second})
    assert first.call_count == 2


@pytest.mark.slow
def test_the_accelerators_tests_stop_at_the_deadline_and_go_on_from_there(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    assert all((accelerator.ROOT / name).exists() for name in accelerator.TESTS)
    assert accelerator.runner(time.monotonic(), tmp_path / "log")("-c", "import time; time.sleep(600)")[0] is None
    (tmp_path / "test_a.py").write_text("def test_old(): assert 0\ndef test_good(): pass\ndef test_bad(): assert 0")
    (outcomes := tmp_path / "outcomes").write_text("test_a.py::test_old\tpassed\n")
    run = accelerator.runner(time.monotonic() + 300, tmp_path / "log")
    found = accelerator.tests(run, outcomes, 1, [tmp_path, "--rootdir", tmp_path])
    assert found == {"status": 1, "result": "2 passed, 1 failed", "failed": ["test_a.py::test_bad"]}
