"""Kinds of cell, sheet and size that a loader can get wrong without a word."""

import io
import re
import zipfile

from d2l_local import load_table
from d2l_local.data.table import cells, limits, sources

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tests.toolkit.test_load_table import load, workbook  # noqa: F401

# ruff: noqa: F811


def table_of(values, name="x"):
    return f"{name};z;y\n" + "".join(f"{x};{i % 3}.5;{i % 4}\n" for i, x in enumerate(values))


def saved(change, rows):
    book = openpyxl.load_workbook(io.BytesIO(workbook(rows)))
    change(book.active)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("written", "numbers"),
    [
        (["45 ₽", "1 200 ₽", "-3 ₽"], [45, 1200, -3]),
        (["₹1,00,000.50", "₹7", "-₹2"], [100000.5, 7, -2]),
        (["6.5", "(3.25)", "(2)"], [6.5, -3.25, -2]),
        (["$ (1,200.50)", "($3)", "(5%)"], [-1200.5, -3, -0.05]),
        (["0.000000000000000000125", "1.5", "2"], [1.25e-19, 1.5, 2]),
    ],
)
def test_ways_to_write_a_number(load, written, numbers):
    assert load(table_of(written)).features[:, 0].tolist() == np.float32(numbers).tolist()


def test_labels_in_brackets_are_not_negative_numbers(load):
    assert load(table_of(["(1)", "(2)"] * 3)).feature_names == ["x: (1)", "x: (2)", "z"]


def test_mixed_currencies_are_pointed_out(load):
    assert "mixes ['$', '€']" in load(table_of(["$5", "€6", "$7"])).notices[0]


@pytest.mark.parametrize(
    "form", ["2024年1月{}日", "3月{}日", "2024년 1월 {}일", "{}. März 2024", "{} de enero de 2024"]
)
def test_dates_in_other_languages_are_left_out(load, form):
    table = load(table_of(form.format(i % 3 + 1) for i in range(9)))
    assert table.feature_names == ["z"] and "holds dates" in table.notices[0]


@pytest.mark.parametrize(
    ("names", "encoding", "named"),
    [
        (["面积", "房间"], "gbk", "GB18030"),
        (["temp °C", "size µm"], "cp1252", "Windows-1252"),
        (["Año", "País"], "cp1252", "Windows-1252"),
        (["price £", "面积"], "utf-8", None),
    ],
)
def test_an_encoding_is_found_and_named(load, names, encoding, named):
    table = load((";".join(names) + ";y\n1;2;3\n4;5;6\n").encode(encoding))
    assert table.feature_names == names
    assert [f"read as {named}" in notice for notice in table.notices] == [True] * bool(named)


def test_an_accent_on_the_last_line_of_a_long_file(load):
    content = "x,y\n" + "1.5,tea\n2.5,milk\n" * 30_000 + "3.5,café\n"
    assert load(content.encode("cp1252")).classes == ["café", "milk", "tea"]


def test_two_stray_quotes_do_not_swallow_the_rows_between(load):
    remarks = [f"remark {i % 2}" for i in range(12)]
    remarks[3], remarks[8] = '"so-so', 'a 12"'
    content = "text\tx\ty\n" + "".join(f"{r}\t{i % 5}\t{i}\n" for i, r in enumerate(remarks))
    with pytest.raises(ValueError, match=r"line 5 has a quotation mark.*line 10.*quotes=False"):
        load(content)
    assert load(content, quotes=False).targets.tolist() == list(range(12))


def test_a_cell_of_several_lines_with_commas_is_one_cell(load):
    assert len(load("k,y\n" + '"one, two\nthree",1\nb,2\n' * 2).targets) == 4


def test_a_very_long_cell(load):
    rows = "".join(f'"{i}, {"word " * 30_000}",{i % 2},{i}\n' for i in range(3))
    assert load("essay,x,y\n" + rows).targets.tolist() == [0, 1, 2]


def test_a_label_merged_over_rows_belongs_to_each(load):
    def merge(sheet):
        for area in ("A1:C1", "A3:A5", "A6:A7"):
            sheet.merge_cells(area)

    labels = ["north", None, None, "south", None]
    rows = [["Yields"], ["plot", "rain", "y"], *([k, i * i, i] for i, k in enumerate(labels))]
    table = load(saved(merge, rows), "plot")
    assert (table.classes, table.targets.tolist()) == (["north", "south"], [0, 0, 0, 1, 1])


def test_hidden_rows_are_read_and_pointed_out(load):
    def hide(sheet):
        sheet.row_dimensions[3].hidden = True

    table = load(saved(hide, [["a", "y"], [1, 2], [3, 4], [5, 7]]))
    assert table.targets.tolist() == [2, 4, 7] and "hidden" in table.notices[0]
    assert "[3]" in table.notices[0]


@pytest.mark.parametrize("other", [2.5, 2])
def test_a_stored_number_says_nothing_about_a_comma_in_text(load, other):
    content = workbook([["a", "b", "y"], ["6,100", 1.5, 1], [other, 2.25, 2]])
    with pytest.raises(ValueError, match=r"'6,100'.*decimal="):
        load(content)
    assert load(content, decimal=",").features.tolist() == [[np.float32(6.1), 1.5], [other, 2.25]]


def test_a_mark_that_only_another_column_settles_is_pointed_out(load):
    table = load("a;y\n1,5;2.000\n2,5;3.000\n")
    assert table.targets.tolist() == [2000, 3000] and "read as 2000" in table.notices[0]


def test_a_cell_in_the_far_corner(load):
    rows = [["a", "y"], *([i, i % 3] for i in range(2000))]
    blank = saved(lambda sheet: sheet.cell(1_048_576, 16_384, " "), rows)
    assert load(blank).features.shape == (2000, 1)
    with pytest.raises(ValueError, match="cell XFD1048576"):
        load(saved(lambda sheet: sheet.cell(1_048_576, 16_384, "x"), rows))


def test_values_that_float32_would_merge(load):
    content = table_of(range(1_700_000_000, 1_700_000_120, 10))
    assert "'x' has 12 different values" in load(content).notices[0]
    assert len(set(load(content, standardize=True).features[:, 0])) == 12
    assert not load(table_of(np.random.default_rng(0).normal(size=20_000))).notices


@pytest.mark.parametrize("place", [0, 5])
def test_a_total_in_any_language(load, place):
    rows = [
        f"{'甲乙'[i % 2]},{x},{y}" for i, (x, y) in enumerate([(1.5, 4), (2, 9)] * 2 + [(3, 1)])
    ]
    assert not load("\n".join(["k,x,y", *rows])).notices
    rows.insert(place, "合计,10,27")
    assert f"skip=[{place + 2}]" in load("\n".join(["k,x,y", *rows])).notices[0]


@pytest.mark.parametrize("name", ["", "Unnamed: 0"])
def test_a_shuffled_index_is_left_out(load, name):
    content = table_of([6, 11, 4, 10, 2], name)
    for options in ({}, {"drop": [0]}):
        assert load(content, **options).feature_names == ["z"]
    assert "numbers the rows" in load(content).notices[0]
    assert len(load(table_of([6.5, 11, 4], name)).feature_names) == 2


def test_a_dataframe_gives_what_its_file_does(load):
    frame = pd.DataFrame(
        {
            "x": [1.125, np.nan, 3.375, 4.5, 5.0],
            "count": pd.array([1, 2, 9, 4, 2], "Int64"),
            "kind": ["a", "b", None, "a", "b"],
            "flag": [True, False, True, True, False],
            "day": pd.date_range("2024-01-01", periods=5),
            "y": pd.Categorical(["no", "yes", "no", "yes", "no"]),
        },
        index=[7, 7, 3, 9, 0],
    )
    before = frame.copy()
    with pytest.raises(ValueError, match=r"^the DataFrame: line 2, column 'x', is empty"):
        load_table(frame)
    got = load_table(frame, standardize=False, missing="drop")
    want = load(frame.to_csv(index=False), missing="drop")
    assert got.features.tolist() == want.features.tolist() and len(got.features) == 4
    assert (got.feature_names, got.classes) == (want.feature_names, ["no", "yes"])
    assert got.targets.tolist() == [0, 0, 1, 0]
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ("1.5,2", "has 2 cells"),
        ("1.5,2,3,4", "has 4 cells"),
        ("oops,2,3", "has 'oops'"),
        ("inf,2,3", "has 'inf'"),
        (",2,3", "is empty"),
        ("True,2,3", "has 'True'"),
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_fault_far_below_the_sample(load, late, message, end):
    lines = ["a,b,y", *(f"{i}.5,{i % 7},{i % 5}" for i in range(1000))]
    lines[700], lines[500] = late, ",," if end == "\n" else lines[500]
    with pytest.raises(ValueError, match=f"line 701.*{message}"):
        load(end.join(lines) + end)


def test_columns_that_are_read_in_several_pieces(load, monkeypatch):
    monkeypatch.setattr(sources, "TEXTS_AT_ONCE", 1)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.integers(999, size=300_000) / 4, "k": "x", "j": "z", "y": 1})
    frame.loc[::2, "y"], frame.loc[299_990, "a"] = 2, np.nan
    table = load(frame.to_csv(index=False, na_rep="broken"), missing="drop")
    assert table.features[:, 0].tolist() == frame["a"].dropna().tolist()
    assert table.targets.tolist() == frame.dropna()["y"].tolist()


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("different texts", "3 different texts"),
        ("lines", "13 lines"),
        ("columns", "3 columns"),
        ("values", "features. That makes"),
    ],
)
def test_each_limit_is_named_and_can_be_raised(load, monkeypatch, limit, message):
    monkeypatch.setitem(limits.MOST, limit, 2)
    monkeypatch.setattr(sources, "TEXTS_AT_ONCE", 1)
    with pytest.raises(ValueError, match=f"{message}.*max_bytes="):
        load(table_of("abc" * 4))
    assert load(table_of("abc" * 4), max_bytes=100 * limits.MAX_BYTES).features.shape == (12, 4)


def test_a_damaged_workbook(load):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<")
    with pytest.raises(ValueError, match=r"damaged \(.+\)"):
        load(buffer.getvalue())


@pytest.mark.parametrize("labels", [[0, 1] * 20, [3, 9, 5, 5] * 10, [*range(1, 41)] * 2])
def test_whole_numbers_that_may_be_classes_are_not_standardised(load, labels):
    table = load(
        "x,y\n" + "".join(f"{i / 8},{y}\n" for i, y in enumerate(labels)), standardize=True
    )
    assert table.targets.tolist() == labels and "categorical=['y']" in table.notices[-1]
    assert table.features.std() == pytest.approx(1)


def test_whole_numbers_that_are_amounts_are_standardised(load):
    table = load("x,y\n" + "".join(f"{i / 8},{i * i}\n" for i in range(50)), standardize=True)
    assert table.targets.std() == pytest.approx(1) and not table.notices


@pytest.mark.parametrize(
    "text", ['tags,price\n"1,2","1,250"\n"3,4","2,500"\n', "tags;price\n1,2;1,250\n3,4;950\n"]
)
def test_a_list_does_not_make_a_thousands_mark_decimal(load, text):
    with pytest.raises(ValueError, match=r"'1,250'.*decimal="):
        load(text)


def test_a_decimal_comma_that_only_another_column_shows_is_pointed_out(load):
    table = load("a;y\n1,5;1,250\n2,5;2,500\n")
    assert table.targets.tolist() == [1.25, 2.5] and "read as 1.25" in table.notices[0]


def test_zeros_that_stand_in_for_results_are_refused(load):
    def stored(*results):
        """As XlsxWriter saves formulas: with a result of 0 unless it is given one."""
        source = zipfile.ZipFile(io.BytesIO(workbook([["a", "y"], [0, "=A2*2"], [3, "=A3*2"]])))
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name in source.namelist():
                content = source.read(name)
                for result in results:
                    content = re.sub(rb"<v ?/>|<v></v>", b"<v>%d</v>" % result, content, count=1)
                archive.writestr(name, content)
        return buffer.getvalue()

    with pytest.raises(ValueError, match="cell B2 is a formula"):
        load(stored(0, 0))
    assert load(stored(0, 6)).targets.tolist() == [0, 6]


def test_with_colabs_old_chardet_utf8_loads_and_other_encodings_are_asked_for(load, monkeypatch):
    monkeypatch.setattr(cells.chardet, "__version__", "5.2.0")
    monkeypatch.setattr(cells.chardet, "detect", lambda content: {"encoding": "MacRoman"})
    text = "température;y\n1;2\n3;5\n"
    assert load(text.encode("utf-8-sig")).feature_names[0] == "température"
    assert load(text.encode("cp1252"), encoding="cp1252").feature_names[0] == "température"
    with pytest.raises(ValueError, match=r"line 1 is not utf-8 text\. Name the encoding"):
        load(text.encode("cp1252"))
