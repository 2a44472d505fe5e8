"""Tables as their owners save them: other separators, no header, R's row names, workbooks, and text columns."""

import datetime
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxsl.cli.dataset import read_datasets
from jaxsl.cli.options import DataOptions

HEADER = ["load", "kind", "member", "y"]
ROWS = [
    [1.5, "two words", True, 2],
    [-0.25, "a;b,c", False, 3.5],
    [307, "two words", False, 4],
    [18, "a;b,c", True, 1e-7],
]
X = {"load": [1.5, -0.25, 307, 18], "kind": ["two words", "a;b,c"] * 2, "member": [1, 0, 0, 1]}
Y = [2, 3.5, 4, 1e-7]


def written(sep, header=HEADER, row_names=False, end=""):
    def cell(value):
        return f'"{value}"' if isinstance(value, str) else str(value).upper()

    rows = [[f"unit {i}"] * row_names + row for i, row in enumerate(ROWS)]
    return "".join(
        [sep.join(map(cell, header)) + "\n"] * bool(header) + [sep.join(map(cell, r)) + end + "\n" for r in rows]
    )


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", classify=False, **options):
        if content is not None:
            (tmp_path / name).write_text(content, encoding="utf-8")
        return read_datasets(DataOptions(tmp_path / name, **{"target": "y"} | options), classify)[0]

    return read


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "data.xlsx")

    return save


@pytest.mark.parametrize("name", ["data.csv", "data.tsv", "data.txt"])
@pytest.mark.parametrize("sep", ",;\t")
@pytest.mark.parametrize(("row_names", "trailing"), [(False, False), (True, False), (False, True)])
def test_commas_semicolons_and_tabs_need_no_option(read, name, sep, row_names, trailing):
    data = read(written(sep, row_names=row_names, end=sep * trailing), name)
    assert (data.X.to_dict("list"), data.y.tolist()) == (X, Y)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (written("  \t "), {"sep": "whitespace"}),
        ("\n  " + written("   ", end=" ").replace("\n", "\n \n  "), {"sep": "whitespace"}),
        (written(" ", row_names=True), {"sep": "whitespace"}),
        (written(" "), {}),
        (written(" ", row_names=True), {}),
        (written(",", header=[]), {"names": ["load, kind", "member,y"]}),
        (written(" ", header=[]), {"sep": "whitespace", "no_header": True, "names": ["load,kind,member,y"]}),
        (written(",", header=list("abcd")), {"skip_rows": 1, "names": ["load,kind,member,y"]}),
        (written(";").replace(".", ","), {"decimal": ","}),
    ],
)
def test_other_layouts_give_the_same_values(read, content, options):
    data = read(content, **options)
    assert (data.X.to_dict("list"), data.y.tolist()) == (X, Y)


def test_columns_with_no_header_are_numbered_from_1(read):
    data = read("5.1,3.5,small,\n4.9,3.0,large,\n", target="3", no_header=True, classify=True)
    assert (data.X.to_dict("list"), data.y.tolist()) == ({"1": [5.1, 4.9], "2": [3.5, 3]}, ["small", "large"])


def test_a_second_separator_in_the_names_or_cells_does_not_mislead(read):
    assert read("load (kg, net);y\n1.5;2\n3;4\n").X.to_dict("list") == {"load (kg, net)": [1.5, 3]}
    assert read("x\tname\ty\n1\tLee, A\t2\n3\tWu, B\t4\n", ignore=["name"]).y.tolist() == [2, 4]
    assert read("y\tnet load\t\n1\t2\n3\t4\n").X.to_dict("list") == {"net load": [2, 4]}
    assert read("x,tags;more,y\n1,a;b,2\n3,c;d,4\n", features=["x"]).y.tolist() == [2, 4]
    with pytest.warns(UserWarning, match="dropped 1 of 3"):
        assert read("y,x,a;b\n1,2,p;q\n3,p;q\n5,6,p;q\n", features=["x"], drop_missing=True).y.tolist() == [1, 5]


def test_row_names_without_quotes_are_announced_and_na_is_a_gap_as_in_r(read):
    with pytest.warns(UserWarning, match="taken as the row's name"):
        data = read("y,x,sex\n7,1,2,f\n8,3,NA,NA\n9,5,6,f\n", impute=True)
    assert data.y.tolist() == [1, 3, 5] and data.X.isna().to_numpy().tolist() == [[0, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b;z\n1,5;2\n3,5;4\n", {}, "no column 'y'.*ambiguous.*--sep , or --sep ';'"),
        ("y,a;b\n1,p;q\n3,p;q\n4,p;q\n", {}, "line 2.*ambiguous"),
        ("1,5;2,5\n3,5;4,5\n", {"no_header": True, "target": "1"}, "line 1.*ambiguous"),
        ("a\tb;y\n1\t2;3\n", {}, "line 2.*ambiguous.*--sep ';' or --sep tab"),
        ("load count\ty\n18.0   8\t307.\n18.0   8\t350.\n", {}, "line 2.*--sep whitespace"),
        ('18.0   8  307.\t"a b"\n15.0   8  350.\t"c"\n', {"target": "1"}, "--no-header.*--sep whitespace"),
        ("5.1,3.5,small\n4.9,3.0,large\n", {"target": "3"}, "--no-header.*--names"),
        ("p,x,s\ne,x,y\n", {"target": "class"}, "--no-header.*--names"),
        ("x,y\n1,2\n3,4\n", {"names": ["a,y"]}, "line 1.*is a header"),
        ("1,2,3\n", {"names": ["a,y"]}, "3 column.*--names lists 2"),
        ("1,2\n", {"names": ["a,b,y"]}, "2 column.*--names lists 3"),
        ("1,2\n", {"no_header": True}, "no column 'y'.* It has '1', '2'. To give .*--names"),
        ("x z y\n1 2 3\n4 6\n", {"sep": "whitespace"}, "line 3 has 2 field"),
        ("x,y\n1,2\n3,4,5\n6,7\n", {}, "line 3 has more fields"),
        ("x,y\n1,2\n3,4,\n", {}, "line 3 has more fields"),
        ("x,y\n1,2\n2,3\nhigh,4\n", {}, "line 4, column 'x': 'high'.*mixes numbers and text"),
        ("x,y\nlow,2\n7,3\nlow,4\n", {}, "line 2, column 'x'.*mixes numbers and text.*'7' on line 3"),
        ("x,y\nTRUE,2\n0,3\n", {}, "mixes numbers and text"),
        ("x,y\nnorth,1\nNorth,2\nnorth,3\n", {}, "line 3.*one level, add --merge-labels"),
        ("x,y\nnorth,1\n,2\nnorth,3\n", {}, "line 3, column 'x'.*--drop-missing or --impute"),
        ("x,y\n1,1\n2,\n", {"impute": True}, r"line 3, column 'y'.*--drop-missing\.$"),
        ("x,z,y\n1,,1\n2,,3\n", {"impute": True}, "column 'z': no row has a value"),
    ],
)
def test_the_message_names_the_cause_and_what_the_file_needs(read, content, options, message):
    with pytest.raises(ValueError, match=f"data.csv.*{message}"):
        read(content, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "advice"),
    [
        *((form, "plain numbers") for form in ["USD {}", "R$ {}", "({})", "${}M", "{},23,456"]),
        *((form, "plain numbers") for form in ["{}kg", "{}.5 km/h", "{} m2", "{}°C", "'{}", "{}-", "{}/4", "{}D+03"]),
        *((form, "a date") for form in ["2024-01-0{}", "{}/2/24", "0{}.02.2024", "{} Jan 2024", "March {}, 2024"]),
        *((form, "a date") for form in ["2024-0{}", "2024-01-0{}T10:00:00Z", "{}:30", "Jan-2{}"]),
    ],
)
def test_amounts_and_dates_do_not_become_dummies_even_if_they_recur(read, form, advice):
    content = "x,y\n" + "".join(f'"{form.format(1 + i % 2)}",{i}\n' for i in range(8))
    with pytest.raises(ValueError, match=f"line 2, column 'x'.*{advice}"):
        read(content)
    assert read(content, categorical=["x"]).X["x"].nunique() == 2


@pytest.mark.parametrize(
    "levels", [["1st", "2nd"], ["18-25", "65+"], ["<=50K", ">50K"], ["A1", "B2"], ["May", "June"], ["yes", "no"]]
)
def test_levels_may_hold_digits(read, levels):
    assert read("x,y\n" + "".join(f"{level},1\n" for level in levels * 2)).X["x"].tolist() == levels * 2


def test_a_word_that_could_mean_missing_is_a_level_until_the_user_says_otherwise(read):
    content = "x,y\n" + "EU,1\nNA,2\n?,3\n" * 3
    with pytest.warns(UserWarning, match="line 3.*'NA' is taken as a level"):
        assert read(content, impute=True).X["x"].fillna("gap").tolist() == ["EU", "NA", "gap"] * 3
    assert read(content, impute=True, missing=["NA"]).X["x"].fillna("gap").tolist() == ["EU", "gap", "gap"] * 3


@pytest.mark.parametrize("other", ["north.", "\N{FULLWIDTH LATIN SMALL LETTER N}orth"])
def test_levels_that_look_alike_are_pointed_out(read, other):
    with pytest.warns(UserWarning, match=f"line 4, column 'x': '{other}' and 'north' are taken as two levels"):
        assert read(f"x,y\nnorth,1\nnorth,2\n{other},3\n").X["x"].nunique() == 2


def test_booleans_are_numbers_except_as_class_labels(read):
    content = "x,y\ntrue,TRUE\nFalse,FALSE\nNA,TRUE\n"
    data = read(content, impute=True)
    assert (data.X["x"].tolist(), data.y.tolist()) == ([True, False, pd.NA], [1, 0, 1])
    assert read(content, impute=True, classify=True).y.tolist() == ["TRUE", "FALSE", "TRUE"]


def test_parquet_text_is_coded_and_its_dates_are_not(read, tmp_path):
    frame = pd.DataFrame(X | {"y": Y, "day": pd.to_datetime(["2024-01-01", "2024-02-01"] * 2)})
    frame.astype({"kind": "category", "member": bool}).to_parquet(tmp_path / "data.parquet")
    assert read(None, "data.parquet", ignore=["day"]).X.to_dict("list") == X
    with pytest.raises(ValueError, match=r"row 1, column 'day'.*a date"):
        read(None, "data.parquet")


def test_a_test_file_is_read_as_the_training_file_was(tmp_path):
    (tmp_path / "a.csv").write_text("y,doors,x\n1,2,1\n2,5more,2\n")
    (tmp_path / "b.csv").write_text("y;doors;x\n3;2;4\n")
    options = DataOptions(tmp_path / "a.csv", "y", categorical=["doors"])
    assert read_datasets(options, False, tmp_path / "b.csv")[1].X.to_dict("list") == {"doors": ["2"], "x": [4]}
    (tmp_path / "b.csv").write_text("y,doors,x\n3,2,high\n")
    with pytest.raises(ValueError, match=r"b\.csv, line 2, column 'x': 'high' is not a number"):
        read_datasets(options, False, tmp_path / "b.csv")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"decimal": ","},
        {"sheet": "TITLED", "skip_rows": 1},
        {"sheet": "titled"},
        {"sheet": "3", "names": [",".join(HEADER)]},
    ],
)
def test_a_workbook_gives_the_values_of_its_csv(read, workbook, options):
    workbook(plain=[HEADER, *ROWS], titled=[["Cars"], [], HEADER, *ROWS[:2], [], *ROWS[2:]], bare=ROWS)
    data = read(None, "data.xlsx", **options)
    assert (data.X.to_dict("list"), data.y.tolist()) == (X, Y)


def test_a_workbooks_numbers_keep_their_digits(read, workbook):
    workbook(only=[["x", "y"], [3.504, 1 / 3], [980, 2e-300]])
    data = read(None, "data.xlsx")
    np.testing.assert_allclose([*data.X["x"], *data.y], [3.504, 980, 1 / 3, 2e-300], rtol=1e-15)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([["x", "y"], [1, 2], [], [None, 3]], {}, "sheet 'first', row 4, column 'x'.*missing"),
        ([["x", "y"], [1, 2], ["#DIV/0!", 3]], {}, "row 3, column 'x': the value is missing"),
        ([["x", "y"], *[[datetime.date(2024, 1, 2), 3]] * 3], {}, "row 2, column 'x'.*a date"),
        ([["x", "y"], [1.234, 2], ["1,5", 3]], {}, "row 3, column 'x': '1,5'.*--decimal"),
        ([["notes"], ["none"]], {}, "no column 'y'.*'second'.*--sheet"),
        ([], {}, "is empty.*--sheet"),
        ([], {"sheet": "third"}, "no sheet 'third'.*'first', 'second'"),
        ([], {"sep": ";"}, "--sep has no effect on a workbook"),
    ],
)
def test_a_doubtful_workbook_is_refused_with_the_place(read, workbook, rows, options, message):
    workbook(first=rows, second=[])
    with pytest.raises(ValueError, match=message):
        read(None, "data.xlsx", **options)


def test_a_workbook_needs_the_extra_and_must_be_one(read, monkeypatch):
    with pytest.raises(ValueError, match="cannot be read as a workbook"):
        read("x,y\n1,2\n", "data.xlsx")
    with pytest.raises(ValueError, match="--sheet has no effect on a text file"):
        read("x,y\n1,2\n", sheet="1")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ValueError, match=r"jaxsl\[excel\]"):
        read(None, "data.xlsx")
