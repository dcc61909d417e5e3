"""CSV files as people save them."""

import numpy as np
import pytest

from bamsprod_optax.training._data import memory, table
from bamsprod_optax.training._data.examples import ReadOptions
from bamsprod_optax.training._data.load import read

CLEAN = "mass,kind,length\n1.5,café,2000\n-2,tea,4\n"
SEMICOLONS = CLEAN.replace(",", ";")
NAN = np.nan


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (path := tmp_path / "data.CSV").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read(str(path), ReadOptions(**{"label": "kind"} | options))

    return load


def with_column(*cells, separator=";"):
    return f"x{separator}kind\n" + "".join(f'"{cell}"{separator}{"ab"[row % 2]}\n' for row, cell in enumerate(cells))


def inputs(contents):
    return contents.splits[0].inputs


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", ", ", "  ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,,\n", ",\n", "\n# checked\n")),
        *(title + CLEAN for title in ("\ufeff", "Drinks, 2024\n\n", "Kind,,\n,,\n", "By kind\nof drink\n", "a,,b\n")),
        *(title + SEMICOLONS for title in ("sep=;\n", '"sep=;"\n', "\n;;\n", "Kind, March\n")),
        CLEAN.replace("kind", "KIND"),
        SEMICOLONS.replace(".", ",").replace("2000", "2.000"),
        CLEAN.replace("2000", '"2,000"'),
        CLEAN.replace("-2", "mass,kind,length\n-2").rstrip(),
        '"mass","kind","length"\n"1.5","café","2e3"\n"-2","tea","4"\n',
        ",mass,kind,length\n0,1.5,café,2e3\n1,-2,tea,4\n",
        '"mass" "kind" "length"\n"7" 1.5 "café" 2000\n"3" -2 "tea" 4\n',
        "mass,kind,length\n1,1.5,café,2000\n2,-2,tea,4\n",
        "mass\tkind\tlength\nMazda RX4\t1.5\tcafé\t2000\nFiat 128\t-2\ttea\t4\n",
    ],
)
def test_every_layout_gives_the_clean_result(load, text):
    found = load(text)
    assert found.columns == ("mass", "length") and found.splits[0].labels.tolist() == ["café", "tea"]
    assert inputs(found).tolist() == [[1.5, 2000], [-2, 4]]


@pytest.mark.parametrize(
    "cells",
    [
        ("1,234.5", "-2", ""),
        ("1.234,5", "−2", "NA"),
        ("1\u00a0234,50", "(2)", "n/a"),
        ("1'234.5", "2-", "?"),
        ("$1,234.50", "-$2", "-"),
        ("1234,5 €", "-2 €", "#DIV/0!"),
        ("1234.5%", "-2%", "NULL"),
        ("1,2345E+03", "-２", "None"),
    ],
)
def test_numbers_and_missing_values_as_people_write_them(load, cells):
    np.testing.assert_equal(inputs(load(with_column(*cells)))[:, 0], [1234.5, -2, NAN])


@pytest.mark.parametrize(
    ("text", "options", "first"),
    [
        (with_column("1.250", *["2.000"] * 200, *["0.125"] * 5), {}, 1.25),
        (with_column("1.250", *["2.000"] * 200, *["1.000.000"] * 5), {}, 1250),
        (with_column("1.250", "950"), dict(decimal=","), 1250),
        (with_column("1.250", "950"), dict(decimal="."), 1.25),
        (with_column("1,250", "950", separator=","), {}, 1250),
        ("x,y,kind\n" + '"1,250","0,5",a\n950,1,b\n' * 3, {}, 1.25),
        ("x;y;z;kind\n12.125;0.5;1,2;a\n" + "12.125;0.5;1;b\n" * 200, {}, 12.125),
        (with_column(*["12.125"] * 200, "1,2"), dict(decimal=","), 12125),
    ],
)
def test_a_mark_is_judged_from_the_whole_column_and_then_the_file(load, text, options, first):
    assert inputs(load(text, **options))[0, 0] == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_column("950", "1.250"), "line 3: column 'x' holds '1.250'.*--decimal"),
        *(
            (with_column(*["12.125"] * 200, "1,2", separator=mark), "holds '12.125'.*--decimal.*line 202.*'1,2'")
            for mark in ",;"
        ),
        (with_column("1,2", "12.125", separator=","), "holds '12.125'.*--decimal"),
        (with_column(*["1.250"] * 200, "1.2"), "holds '1.250'.*--decimal.*line 202.*'1.2'"),
        ("x;y;kind\n" + "12.125;1;a\n" * 200 + "12.125;1,2;b\n", "'x' holds '12.125'.*line 202: column 'y'"),
        ("x;y;kind\n" + "0.5;12.125;a\n" * 200 + "0.5;1,2;b\n", "line 202: .*'1,2', but the file's decimal mark is"),
        ("x,kind\n" + "1,0\n2,1\n" * 50 + "3,0.5\n", "whole numbers, except for 0.5"),
        ("x,kind\n1,EU\n2,NA\n", "line 3: .*'NA'.*--categorical 'kind'.*--ignore-label 'NA'"),
        ("mass,kind\n1,5,a\n3,5,b\n", "line 2: there are 3 cells"),
        ("mass,kind\n1.5,2,a\n2.5,2,b\n", "line 2: there are 3 cells"),
        ("mass,kind\nred,2,a\nred,3,b\n", "line 2: there are 3 cells"),
        (with_column("1.5", "2.5", "3,5"), "line 4: column 'x' holds '3,5'"),
        (with_column("1", "2", "light"), "line 4: column 'x' holds 'light'.*--ignore 'x' or --categorical 'x'"),
        (with_column("1", "2", "inf"), "holds 'inf'"),
        (with_column("1", "2", "1e99"), "holds '1e99'"),
        (with_column("1 kg", "2 kg", "300 g"), "holds '300 g'"),
        (with_column(*(f"note {row}" for row in range(30))), "column 'x' has 30 different texts.*--ignore"),
        (CLEAN.replace("1.5", "1,5"), "line 2: there are 4 cells"),
        (CLEAN + "Total,3\n", "line 4: there are 2 cells"),
        (CLEAN.replace("2000", '"2000'), "line 2: a quote is not closed"),
        (CLEAN.replace("2000", '"2000').replace("4", '4"') + "1,tea,1\n", "line 2: a quote is not closed"),
        (CLEAN.replace("2000", '"2000') + "1,tea,1\n" * 20000, "line 2: .*quote that is never closed"),
        (CLEAN.replace("length", "mass"), "more than one column 'mass'"),
        ("Drinks\n" + CLEAN.replace("kind", "sort"), "no column 'kind': line 2 names 'mass', 'sort'"),
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("mass,kind\n", "no rows"),
        ("x,kind\n1,\n2,\n", "'kind' is empty"),
        ("x,kind\n1,many\n" + "".join(f"1,{row}.5\n" for row in range(30)), "holds 'many'.*--task classification"),
        ("x,kind\n" + "".join(f"1,{row}\n" for row in range(30)), "30 different whole numbers"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_is_faulty_or_ambiguous_is_named(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_categories(load):
    found = load(with_column("red", "None", "NA", "TRUE", "true", "", "two\nlines"))
    assert found.cell_types.categories == (("None", "red", "true", "two\nlines"),)
    np.testing.assert_equal(inputs(found)[:, 0], [1, 0, NAN, 2, 2, NAN, 3])
    assert load(with_column("1st", "2nd", "3rd")).cell_types.categories == (("1st", "2nd", "3rd"),)
    assert load(with_column("1", "2.0", "NA"), categorical=("x",)).cell_types.categories == (("1", "2", "NA"),)


@pytest.mark.parametrize("other", ["RED", "red.", "ｒｅｄ"])
def test_categories_that_look_alike_are_named(load, capsys, other):
    assert len(load(with_column("red", other, "blue")).cell_types.categories[0]) == 3
    assert repr(other) in (printed := capsys.readouterr().err) and "blue" not in printed


def test_rows_without_a_label_and_a_row_of_totals_are_counted_out(load, capsys):
    rows = "".join(f"{'pq'[row % 2]},{row * row},{row}.5\n" for row in range(8))
    found = load(f"part,x,kind\nq,1,\n{rows}Total,140,32\nSource: us,,\n".replace("q,1,\n", "q,,n/a\n"))
    assert found.task == "regression" and found.splits[0].labels.tolist() == [row + 0.5 for row in range(8)]
    assert found.cell_types.categories[0] == ("p", "q") and inputs(found)[:, 0].tolist() == [0, 1] * 4
    printed = capsys.readouterr().err
    assert "2 of 11 rows are left out" in printed and "line 11 holds the sums" in printed


def test_new_rows_are_read_as_the_training_rows_were(load, tmp_path, capsys):
    trained = load("colour;mass_kg;kind\nred;0,5 kg;a\nblue;2 kg;b\n")

    def new(text):
        (path := tmp_path / "new.csv").write_text(text)
        found, lines = table.read_unlabelled(path, ReadOptions(columns=trained.columns, cell_types=trained.cell_types))
        return inputs(found), lines

    rows, lines = new("Mass Kg;id;colour\n1.250;x;RED\n\n;y;pink\n1;z;pink\n")
    np.testing.assert_equal((rows, lines), ([[1, 1250], [NAN, NAN], [NAN, 1]], [2, 4, 5]))
    assert "in 2 of 3 rows, column 'colour' has a category that training did not ('pink')" in capsys.readouterr().err
    for mass, message in (("3 lb", "is in lb, but in training it was in kg"), ("heavy", "the model takes numbers")):
        with pytest.raises(ValueError, match=message):
            new(f"colour,mass_kg\nred,{mass}\n")


def test_choosing_columns(load, capsys):
    assert load(CLEAN, ignore=("mass",)).columns == ("length",)
    with pytest.raises(ValueError, match="--label. It has 'mass', 'kind', 'length'"):
        load("Drinks\n" + CLEAN, label=None)


@pytest.mark.parametrize(
    "numbers",
    [range(20), range(20, 0, -1), np.roll(range(20), 7), [*range(8), *range(12, 24)], range(10**9, 10**9 + 20)],
)
def test_a_column_that_numbers_the_rows_is_left_out_unless_it_is_kept(load, capsys, numbers):
    text = "id,x,kind\n" + "".join(f"{number},{row * row},{row // 10}\n" for row, number in enumerate(numbers))
    assert load(text).columns == ("x",) and inputs(load(text))[:3].tolist() == [[0], [1], [4]]
    assert "'id' only numbers the rows" in capsys.readouterr().err
    assert load(text, keep=("id",)).columns == load(text, columns=("id", "x")).columns == ("id", "x")
    with pytest.raises(ValueError, match="no inputs but 'id'.*--keep"):
        load(text, ignore=("x",))


@pytest.mark.parametrize(
    ("names", "options", "kept"),
    [
        ("EU None", {}, "EU None"),
        ("EU NA", dict(categorical=("kind",)), "EU NA"),
        ("EU NA None", dict(ignore_label=("NA",)), "EU None"),
        ("EU NA ?", dict(class_names=("EU", "NA")), "EU NA"),
        ("EU NaN AS", {}, "EU AS"),
        ("0 NA 1", {}, "0 1"),
    ],
)
def test_labels_that_look_missing(load, names, options, kept):
    found = load("x,kind\n" + "".join(f"1,{name}\n" for name in names.split()), **options)
    assert found.splits[0].labels.tolist() == kept.split()


def test_a_table_past_the_limit_is_refused_from_its_first_rows(load, monkeypatch):
    monkeypatch.setattr(memory, "free", lambda: 1.3e9)
    with pytest.raises(ValueError, match="limit here"):
        load("x,kind\n" + "1,a\n" * 4_000_000 + "a short row\n")
