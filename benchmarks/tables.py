"""`bamsprod train` on five real tables, beside boosted trees and a linear model. It needs `plotnine`, for the data."""

import argparse
import functools
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.datasets
from plotnine import data as plotnine_data
from sklearn import compose, datasets, ensemble, impute, linear_model, pipeline, preprocessing

from bamsprod_optax.training._data.examples import held_out_rows
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record
from benchmarks.recipes import command

SHUFFLES = 5
# Each table's loader, label and task.
TABLES = {
    "breast cancer": (lambda: datasets.load_breast_cancer(as_frame=True).frame, "target", "classification"),
    "penguins": (lambda: plotnine_data.penguins, "sex", "classification"),
    "1996 election": (lambda: statsmodels.datasets.anes96.load_pandas().data, "vote", "classification"),
    "diabetes": (lambda: datasets.load_diabetes(as_frame=True, scaled=False).frame, "target", "regression"),
    "diamonds": (lambda: plotnine_data.diamonds, "price", "regression"),
}


def baselines(table: pd.DataFrame, label: str, task: str) -> dict[str, float]:
    """Accuracy or R² on the rows that the command tests on, after training on all the others."""
    x, y = table.drop(columns=label), table[label]
    categories = list(x.select_dtypes(exclude="number"))
    x = x.astype(dict.fromkeys(categories, "category"))
    numbers = pipeline.make_pipeline(impute.SimpleImputer(add_indicator=True), preprocessing.StandardScaler())
    one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore")
    coding = compose.make_column_transformer((one_hot, categories), remainder=numbers)
    if task == "regression":
        trees, linear = ensemble.HistGradientBoostingRegressor(random_state=0), linear_model.Ridge()
    else:
        trees, linear = ensemble.HistGradientBoostingClassifier(random_state=0), linear_model.LogisticRegression()
    training, test = held_out_rows(len(y), len(y) // 5)
    return {
        name: model.fit(x.iloc[training], y.iloc[training]).score(x.iloc[test], y.iloc[test])
        for name, model in (("trees", trees), ("linear", pipeline.make_pipeline(coding, linear)))
    }


def measure(name: str, shuffle: int) -> dict:
    load, label, task = TABLES[name]
    table = load().dropna(subset=label)
    table = table.iloc[np.random.RandomState(shuffle).permutation(len(table))]
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder, "table.csv"), index=False)
        flags = "--label", label, "--task", task, "--seed", shuffle, "--out", Path(folder, "run")
        printed = command("train", "--data", path, *flags)
    score = float(re.search(r"^Test.* (\S+?)%?$", printed, re.MULTILINE)[1]) / (1 if task == "regression" else 100)
    scores = {"ours": score} | baselines(table, label, task)
    return {"table": name, "task": task, "shape": table.shape} | {key: round(x, 4) for key, x in scores.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS / "tables.json")
    cases = {f"{name} {n}": functools.partial(measure, name, n) for name in TABLES for n in range(SHUFFLES)}
    record(parser.parse_args().results, describe("scikit-learn"), cases)
