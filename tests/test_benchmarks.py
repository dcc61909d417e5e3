import numpy as np
import pytest

from benchmarks import report
from benchmarks.study import analysis, plots, run, tables
from benchmarks.study.rivals import RIVALS
from benchmarks.study.tasks import TASKS
from tests.helpers import normal


def test_the_published_tables_come_from_the_raw_results():
    blocks = report.blocks()
    for page in report.PAGES:
        text = page.read_text(encoding="utf-8")
        assert blocks["study-headline" if page.name == "README.md" else "margins"] in text
        assert report.filled(text, blocks) == text


def test_statistics_by_hand():
    assert analysis.interval(np.array([1.0, 2.0, 3.0])) == pytest.approx((2, 4.303 / 3**0.5), abs=1e-3)
    curves = np.array([[0.0, 40, 80, 60], [20, 60, 100, 80]])
    outcome = analysis.Outcome({-4.0: 10, -3.0: 70, 0.0: 75, 0.5: 80}, 0.5, None, None, curves)
    assert [outcome.share_to_reach(target) for target in (5, 70, 91)] == [1 / 4, 2.5 / 4, None]
    assert outcome.worst_drop() == 10 and outcome.at_edge


@pytest.mark.parametrize(("peak", "extra"), [(-1.6, [-1.75, -1.25]), (0.6, [0.5, 1.0]), (-9, [-3.5, -4.0])])
def test_tuning_refines_or_extends_its_grid(peak, extra):
    scores = {}
    for _ in range(run.TRIALS):
        exponent = run.next_trial(scores, -3)
        scores[exponent] = -abs(exponent - peak)
    assert list(scores) == [-3, -2.5, -2, -1.5, -1, -0.5, 0, *extra]


@pytest.mark.slow
def test_a_tiny_study_resumes_and_reports(tmp_path, monkeypatch):
    images = normal(0, 96, 28, 28, 1)
    examples = images, (images.sum((1, 2, 3)) > 0).astype(np.int32)
    task = TASKS["mlp-short"]._replace(data=lambda: (examples,) * 3, steps=20, batch=48, seeds=2, sample=96)
    rivals = {name: RIVALS[name] for name in ("BAMSProd", "band off", "Adam", "AMSGrad", "Bop")}
    for name, value in dict(GRID=2, TRIALS=2, CHECKPOINTS=2).items():
        monkeypatch.setattr(run, name, value)
    run.run(path := tmp_path / "study.jsonl", {"tiny": task}, rivals)
    whole = path.read_text()
    path.write_text(whole[:-20])
    run.run(path, {"tiny": task}, rivals)
    assert path.read_text() == whole
    study = analysis.outcomes(run.read(path))
    assert study["tiny", "constant", "BAMSProd"].test.min() > 30  # Chance is 10.
    assert np.shape(tables.margins(study)) == (13, 3) and np.shape(tables.detail(study, "tiny", 20)) == (11, 6)
    for plot in (plots.rates, plots.curves):
        plot(study, picture := tmp_path / f"{plot.__name__}.png")
        assert picture.read_bytes().startswith(b"\x89PNG")
