"""Tables as people save them give the numbers of a clean file, or a message that helps."""

import csv
import io
import zipfile

import d2l_local
from d2l_local import load_table
from d2l_local.data.airfoil import airfoil_path, load_airfoil

import numpy as np
import openpyxl
import pytest


@pytest.fixture
def load(tmp_path):
    def load(content, *arguments, standardize=False, **options):
        path = tmp_path / "table.dat"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_table(path, *arguments, standardize=standardize, **options)

    return load


def workbook(*sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for i, rows in enumerate(sheets):
        sheet = book.create_sheet(f"S{i}") if i else book.active
        for row in rows:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()


def test_the_airfoil_path_gives_what_its_own_loader_does():
    table, (features, targets) = d2l_local.load_table(airfoil_path()), load_airfoil(1503)
    np.testing.assert_allclose(table.features, features, atol=1e-5)
    np.testing.assert_allclose(table.targets, targets, atol=1e-5)
    assert (table.features.dtype, table.targets.dtype) == (np.float32, np.float32)
    assert not load_table(airfoil_path(), standardize=False, names=list("abcdef")).notices


def random_file(rng):
    """A random table in a random dialect, with its names, its numbers and its labels."""
    rows, width = rng.integers(8, 60), rng.integers(2, 6)
    numbers = (rng.normal(size=(rows, width)) * 10.0 ** rng.integers(0, 6, width)).round(2)
    names = list(rng.permutation(["Größe", "cost, $", 'a "b"', "x_1", "t (°C)", "a;b"])[:width])
    labels = rng.permutation(np.resize(["café", "tea, iced", "New York"], rows)).tolist()
    delimiter, mark = rng.choice(list(",;\t| ")), rng.choice(list(".,"))
    gap = rng.choice(["", "", ",."[mark == ","], "\u00a0", "'"])
    header, excel = rng.random() < 0.8, rng.random() < 0.15

    def cell(x):
        return x if excel else f"{x:,.2f}".translate({ord(","): gap, ord("."): mark})

    lines = [[*map(cell, row), label] for row, label in zip(numbers.tolist(), labels, strict=True)]
    lines[:0] = [[*names, "drink"]] * header
    for place in rng.integers(len(lines), size=rng.integers(3)):
        lines.insert(place, [] if delimiter == " " else [""] * rng.choice([0, width + 1]))
    lines[:0] = [["Results, week 3"], []] * (rng.random() < 0.3)
    if excel:
        return workbook(lines), names * header, numbers, labels
    text, quoting = io.StringIO(), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    end = str(rng.choice(["\n", "\r\n", "\r"]))
    csv.writer(text, delimiter=str(delimiter), quoting=int(quoting), lineterminator=end).writerows(
        lines
    )
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
    return text.getvalue().encode(encoding), names * header, numbers, labels


@pytest.mark.parametrize("block", range(4))
def test_a_random_table_in_a_random_dialect_reads_back(load, block):
    for seed in range(75 * block, 75 * block + 75):
        content, names, numbers, labels = random_file(np.random.default_rng(seed))
        table = load(content, "DRINK" if names else None)
        np.testing.assert_array_equal(table.features, numbers.astype(np.float32), f"seed {seed}")
        assert [table.classes[i] for i in table.targets] == labels, seed
        assert not names or table.feature_names == names, seed


@pytest.mark.parametrize(
    "content",
    [
        "a  b   y\n 1.5   2000 3\n-4   5\t6\n7 8 9",
        "# a b y\n1.5 2e3 3\n-4 5 6\n7 8 9\n",
        "sep=;\na;b;y;\n1,5;2.000;3;\n−4;5;6;\n7;8;9;\n",
        'a , "b" , y\n1.5, "2,000", 3,\n-4, 5, 6,\n7, 8, 9,\n',
        ",a,b,y\n0,1.5,2000,3\n1,-4,5,6\n2,7,8,9\n",
        "Run 7,,\nBy:,me,\n,,\n'a','b','y'\n$1.50,2 000,300%\n-$4,5,600%\n$7,8,900%\n\x1a",
        workbook(
            [["notes"]],
            [[], [None, "a", "b", "y"], [None, 1.5, 2000, 3], [None, -4, "5", 6], [None, 7, 8, 9]],
        ),
    ],
    ids=["spaces", "numpy", "excel csv", "padding", "index", "title and units", "workbook"],
)
def test_forms_of_one_table(load, content):
    table = load(content)
    assert table.features.tolist() == [[1.5, 2000], [-4, 5], [7, 8]]
    assert (table.targets.tolist(), table.feature_names) == ([3, 6, 9], ["a", "b"])


def test_kinds_of_column(load, capsys):
    rows = [
        f"id{i},2024-01-0{i % 2 + 1},{'ab'[i % 2]},0.1,{i},{'no' if i else 'yes'}" for i in range(6)
    ]
    table = load("\n".join(["who,when,kind,same,x,ok", *rows]), standardize=True)
    assert table.feature_names == ["kind: a", "kind: b", "same", "x"]
    assert table.features[:2, :3].tolist() == [[1, 0, 0], [0, 1, 0]]
    assert table.features[:, 3].std() == pytest.approx(1)
    assert (table.classes, table.targets.tolist()) == (["no", "yes"], [1, 0, 0, 0, 0, 0])
    said = capsys.readouterr().out
    assert "'who' has 6 different texts" in said and "'when' holds dates" in said


def test_labels_that_look_alike(load):
    table = load("x,y\n1,café\n2,cafe\u0301\n3,Tea\n4,tea.\n5,Tea\n6,Tea\n")
    assert table.classes == ["Tea", "café", "tea."]
    assert "'y' has ['Tea', 'tea.'], which look alike" in table.notices[-1]


@pytest.mark.parametrize(
    ("content", "options", "targets", "notice"),
    [
        ("Age group,Test score\n" + "18 to 25,5\n26 to 35,7\n" * 2, {}, [5, 7] * 2, "the header"),
        ("1,5 2,5\n3,5 4,5\n", {}, [2.5, 4.5], "split at spaces"),
        (
            "n.d.,x\n1.5,2\n2.5,3\n",
            {"names": ["a", "b"]},
            [2, 3],
            "line 1 was taken for the header",
        ),
        ("x,y\n<1,1\n<1,2\n<1,2\n5,3\n", {}, [1, 2, 2, 3], "line 5, column 'x', has '5', but"),
        ("x,y\n1,50%\n2,50\n", {}, [0.5, 50], "line 3, column 'y', has '50' among percentages"),
        ("# By lab\n# x y z\n1 2 3\n4 5 6\n", {"target": "z"}, [3, 6], "'# By lab' on"),
        ('"a" "y"\n"1" 5 2\n"2" 4 5\n"3" 7 8\n', {"target": "a"}, [5, 4, 7], "counts the rows"),
        ("red,,\nred,3,4\nred,5,6\n", {"header": False, "missing": "drop"}, [4, 6], "lines 1 on"),
    ],
)
def test_a_guess_is_announced(load, content, options, targets, notice):
    table = load(content, **options)
    assert table.targets.tolist() == targets and notice in " ".join(table.notices)


def test_choosing_columns(load):
    table = load("a,A,digit,z\n1,2,7,0\n3,4,1,0\n5,6,7,0\n", drop="Z", categorical=["digit"])
    assert (table.classes, table.feature_names) == (["1", "7"], ["a", "A"])
    assert load("a,A,b\n1,2,3\n", "A").targets == load("a,A,b\n1,2,3\n", 1).targets == [2]


@pytest.mark.parametrize(
    ("content", "message", "options", "targets"),
    [
        (
            "a,y\n1,2\n\n,4\n5,6\n",
            "line 4, column 'a', is empty.*missing=",
            {"missing": "drop"},
            [2, 6],
        ),
        (
            "a,y\n1,2\nn/a,4\n5,6\n",
            r"line 3, column 'a', has 'n/a'.*skip=\[3",
            {"skip": [3]},
            [2, 6],
        ),
        ('t,a,y\n"x\ny",1,2\nx,1e99,4\nx,5,6\n', "line 4, column 'a'", {"drop": "a"}, [2, 4, 6]),
        ("a,b,y\n1,2,3\n4,5\n7,8,9\n", "line 3 has 2 cells.*column 3", {"skip": [3]}, [3, 9]),
        ("1,2\n4,5,6\n7,8,9\n", "line 1 has 2 cells", {"skip": [1]}, [6, 9]),
        ("a,y\n1,2\n3,4,5\n6,7\n", "line 3 has 3 cells", {"skip": [3]}, [2, 7]),
        ("b,y\nr1,1,2\nr2,3,4\n", "line 1 has 2 cells", {"skip": [1]}, [2, 4]),
        (
            "a;y\n1;1.234\n2;5.678\n",
            "line 2, column 'y', has '1.234'.*decimal=",
            {"decimal": ","},
            [1234, 5678],
        ),
        ('a,y\n1,"1,250"\n2,7\n', "line 2, column 'y'.*decimal=", {"decimal": ","}, [1.25, 7]),
        (
            "a;y\n1;1.5\n2;2,5\n3;3,5\n",
            "line 2, column 'y'.*different decimal",
            {"skip": [2]},
            [2.5, 3.5],
        ),
        ("1,oops,3\n4,5,6\n7,8,9\n", "line 1 could be a header", {"header": True}, [6, 9]),
        ("0,1,2\n4.5,5,6\n7,8,9\n", "line 1 could be a header", {"header": False}, [2, 6, 9]),
        (
            "1,,3\n4,5,6\n7,8,9\n",
            "line 1, column 'column 2', is empty",
            {"missing": "drop"},
            [6, 9],
        ),
        ("a,y\nm,s\n1,2\n3,4\n", r"lines 1 and 2 both.*skip=\[2", {"skip": [2]}, [2, 4]),
        (
            "Run, spring\nx,y\n1,2\n3,4\n5,7\n",
            r"lines 1 and 2 both.*skip=\[1",
            {"skip": [1]},
            [2, 4, 7],
        ),
        ('"Big" survey\na,y\n1,2\n3,4\n', "line 1", {"skip": [1]}, [2, 4]),
        ("name,2019,2020\na,1,2\nb,3,4\n", "line 1 could be", {"header": True}, [2, 4]),
        (
            "400,450,k\n" + "0.1,0.2,a\n0.3,0.4,b\n" * 2,
            "line 1 could be",
            {"header": True},
            [0, 1, 0, 1],
        ),
        (
            "k,y\nx,1\nx,3\nMean,2\nSD,1\n",
            "line 4, column 1, says 'Mean'",
            {"skip": [4, 5]},
            [1, 3],
        ),
        ("x,y\n1,a\n2,NA\n3,a\n", "line 3, column 'y', has 'NA'", {"categorical": "y"}, [1, 0, 1]),
        (workbook([["a", "y"], [1, "=A2*2"]]), "cell B2 is a formula", None, None),
        ("k,y\nx,1\nx,2\nTotal,3\n", "line 4, column 1, says 'Total'", {"skip": [4]}, [1, 2]),
        ("a,y\n1,2024-01-01\n2,2024-01-02\n", "target.*dates.*target=", None, None),
        ('a,y\n1,2\n"3,4\n5,6\n', "line 3 has a quotation mark", None, None),
        ("a:y\n1:2\n", "only one column.*delimiter=", {"delimiter": ":"}, [2]),
        ("Ť,y\n1,2\n".encode("cp1250"), "line 1.*encoding=", {"encoding": "cp1250"}, [2]),
        (workbook([["a", "y"], [1, 2]], [["a", "y"], [3, 4]]), "sheet=", {"sheet": "S1"}, [4]),
        (workbook([[], ["a", "y"], [1, 2], [None, 4]]), "line 4, column 'a'", {"skip": [4]}, [2]),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_doubt_names_its_place_and_the_option_that_settles_it(
    load, content, message, options, targets
):
    with pytest.raises(ValueError, match=f"^table.dat: .*{message}"):
        load(content)
    if options:
        assert load(content, **options).targets.tolist() == targets


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("table.csv", "a,y\n1,2\n")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "empty"),
        (b"\xef\xbb\xbf \r\n,,\n", {}, "empty"),
        (b"a,y\n", {}, "no data below"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", {}, "binary"),
        (bytes(100), {}, "binary"),
        (zipped(), {}, "binary"),
        (b"a,y\n1,2\n", {"max_bytes": 5}, "the limit is"),
        (workbook([[1, 2]] * 2000), {"max_bytes": 50_000}, "unpacks to"),
        (b"a,y\n1,2\n", {"target": "z"}, r"'z' is not a column.*\['a', 'y'\]"),
        (b"a,y\n1,2\n", {"encoding": "western"}, "cp1252"),
        (b"a,y\n1,2\n", {"header": 0}, "True or False"),
        (b"ab,AB,y\n1,2,3\n", {"target": "Ab"}, "could be several"),
    ],
    ids=range(12),
)
def test_refusals(load, content, options, message):
    with pytest.raises(ValueError, match=message):
        load(content, **options)


@pytest.mark.parametrize(
    ("name", "cell", "noticed"),
    [
        ("no", lambda i: i + 1, True),
        ("PassengerId", lambda i: 7 * i % 12, True),
        ("sale_date", lambda i: 45352 + i // 2, True),
        ("acid", lambda i: 7 * i % 12, False),
        ("width", lambda i: 2 * i, False),
        ("id", lambda i: i + 0.25, False),
    ],
)
def test_a_numeric_identifier_is_kept_and_pointed_out(load, name, cell, noticed):
    table = load(f"{name},x,y\n" + "".join(f"{cell(i)},{i % 3},{i}\n" for i in range(12)))
    assert table.features[:, 0].tolist() == [cell(i) for i in range(12)]
    assert [f"drop=[{name!r}]" in notice for notice in table.notices] == [True] * noticed


@pytest.mark.parametrize("value", ["checked", "1"])
def test_a_target_with_one_value_is_pointed_out(load, value):
    table = load(f"x,price,note\n1,5,{value}\n4,3,{value}\n2,8,{value}\n")
    assert "'note', has one value only. Pass another target=" in table.notices[0]
