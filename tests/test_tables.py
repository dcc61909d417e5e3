"""CSV files as people save them, and the units of what was read."""

import numpy as np
import pytest

from bamsprod_optax.training._data import memory, units
from bamsprod_optax.training._data.examples import Wanted
from bamsprod_optax.training._data.load import read
from tests.helpers import assert_equal, normal

CLEAN = "mass,kind,length\n1.5,café,2e3\n-2,tea,4\n"


def table(tmp_path, text, **wanted):
    (path := tmp_path / "data.CSV").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read(str(path), Wanted(**{"label": "kind"} | wanted))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", ", ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,,\n", ",\n")),
        "\ufeff" + CLEAN,
        CLEAN.replace("kind", "KIND"),
        "\n;;\n" + CLEAN.replace(",", ";").rstrip(),
        '"mass","kind","length"\n"1.5","café","2e3"\n"-2","tea","4"\n',
        ",mass,kind,length\n0,1.5,café,2e3\n1,-2,tea,4\n",
    ],
)
def test_every_form_gives_the_clean_result(tmp_path, text):
    found = table(tmp_path, text)
    assert found.columns == ("mass", "length") and found.splits[0].labels.tolist() == ["café", "tea"]
    assert_equal(found.splits[0].inputs, np.array([[1.5, 2000], [-2, 4]]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Drinks, 2024\n\n" + CLEAN, "no column 'kind': line 1 names 'Drinks', '2024'.*title"),
        (CLEAN.replace(",", ";").replace(".", ","), "line 2: column 'mass' holds '1,5'.*decimal point"),
        (CLEAN.replace("1.5", "1,5"), "line 2: there are 4 cells"),
        (CLEAN + "Total,3\n", "line 4: there are 2 cells"),
        (CLEAN.replace("-2", ""), "line 3: column 'mass' holds ''.*Fill"),
        (CLEAN.replace("-2", "NaN"), "line 3: column 'mass' holds 'nan'"),
        (CLEAN.replace("-2", "1e99"), "line 3: column 'mass' holds 'inf'"),
        (CLEAN.replace("-2", "light"), "holds 'light'.*--ignore 'mass'"),
        (CLEAN.replace("tea", ""), "line 3: the label"),
        (CLEAN.replace("length", "mass"), "more than one column 'mass'"),
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("mass,kind\n", "no rows"),
    ],
)
def test_other_forms_are_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        table(tmp_path, text)


def test_choosing_columns(tmp_path, capsys):
    assert table(tmp_path, CLEAN.replace("-2", "light"), ignore=("mass",)).columns == ("length",)
    assert table(tmp_path, CLEAN, columns=("length", "mass")).splits[0].inputs[0].tolist() == [2000, 1.5]
    with pytest.raises(ValueError, match="--label. It has 'mass', 'kind', 'length'"):
        table(tmp_path, CLEAN, label=None)
    table(tmp_path, "Id,kind\n" + "".join(f"{row},{row // 5}\n" for row in range(10)))
    assert "'Id' counts the rows" in capsys.readouterr().err


def test_a_dot_that_may_mark_thousands_is_named(tmp_path, capsys):
    table(tmp_path, "price;mass;kind\n950;0.125;a\n1.250;2;b\n")
    (line,) = capsys.readouterr().err.splitlines()
    assert "'1.250' in column 'price'" in line


def test_a_table_past_the_limit_is_refused_from_its_first_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free", lambda: 1.3e9)
    with pytest.raises(ValueError, match="limit here"):
        table(tmp_path, "x,kind\n" + "1,a\n" * 100 + "x,a\n" * 4_000_000)


def test_each_column_is_normalised_in_its_own_units(capsys):
    rows = normal(0, 2000, 4) * np.float32([1e-6, 1, 1e6, 0]) + np.float32([0, 1e4, -3e7, 7])
    found = units.measure(rows, None)
    scaled = (rows - np.array(found.centre)) / np.array(found.spread)
    assert np.abs(scaled.mean(0)).max() < 1 / 15 and np.abs(np.log2(scaled.std(0)[:3])).max() <= 0.5
    assert not found.clip and not capsys.readouterr().err


@pytest.mark.parametrize(("values", "count"), [((-99999,), 3), ((-9999, 9999), 50), ((-999, -888), 700), ((-3e38,), 1)])
def test_no_data_values_are_named_and_left_out(capsys, values, count):
    clean = normal(0, 1000, 2)
    rows = np.concatenate([clean, np.resize(np.float32([[0, value] for value in values]), (count, 2))])
    found = units.measure(rows, ("a", "b"))
    assert found.clip and (found.low[1], found.high[1], found.spread[1]) == (clean[:, 1].min(), clean[:, 1].max(), 1)
    assert f"{min(values):.7g}" in (printed := capsys.readouterr().err) and "'b'" in printed and "'a'" not in printed


def test_ordinary_columns_raise_no_warning(capsys):
    x = normal(0, 3000)
    rows = np.stack([x, np.exp(2 * x), x > 2.5, np.round(x), np.maximum(x - 2, 0) * 1e4], 1)
    found = units.measure(rows[:2500], None)
    for part in (rows[2500:], rows[2500:2501]):
        units.compare(part, found, None, "the test split")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("shape", [(50, 4, 4, 1), (800, 1)])
@pytest.mark.parametrize(("scale", "offset"), [(255, 0), (1 / 255, 0), (1, -2)])
def test_other_units_are_named(capsys, shape, scale, offset):
    inputs = np.random.RandomState(0).uniform(size=shape)
    units.compare(inputs * scale + offset, units.measure(inputs, None), None, "the test split")
    assert "the test split seems to be in other units" in capsys.readouterr().err
