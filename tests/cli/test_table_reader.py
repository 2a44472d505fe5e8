import gzip

import numpy as np
import pandas as pd
import pytest

from jaxsl.cli.dataset import read_datasets
from jaxsl.cli.options import DataOptions

CLEAN = "y,größe,weight,name\n18,11.5,3504,chevelle\n15.5,-0.25,980,skylark\n24,7,1234.5,corona\n"
X, Y = [[11.5, 3504], [-0.25, 980], [7, 1234.5]], [18, 15.5, 24]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, classify=False, name="data.csv", **options):
        path = tmp_path / name
        if isinstance(content, pd.DataFrame):
            content.to_parquet(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_datasets(DataOptions(path, **{"target": "y"} | options), classify)[0]

    return read


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        ("\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"), {}),
        (CLEAN.replace(",", " , "), {}),
        (CLEAN.replace("\n", ",,\n"), {}),
        (CLEAN.replace("y,größe", " Y ,GRO\u0308SSE"), {}),
        (CLEAN.replace("skylark", '"sky, ""lark""\n320"').replace("corona", ""), {}),
        (CLEAN.replace("-", "\N{MINUS SIGN}").replace("980", "9.8E+02"), {}),
        (CLEAN.replace(",", "\t"), {"name": "data.tsv"}),
        (CLEAN.replace(",", "\t"), {"sep": "tab"}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        ('Cars, 15" wheels\n\n' + CLEAN, {"skip_rows": 1}),
        (CLEAN.replace("3504", '"3,504"'), {"thousands": ","}),
        (EUROPEAN, {"sep": ";", "decimal": ","}),
        (EUROPEAN.replace("1234", "1.234"), {"sep": ";", "decimal": ",", "thousands": "."}),
        (EUROPEAN.replace("1234", "1\u202f234"), {"sep": ";", "decimal": ",", "thousands": " "}),
        ("# note\n# made by a, b\n# more\n" + CLEAN, {}),
        ("# y,größe,weight,name\n" * 300 + CLEAN.replace("\n24", "\n# checked\n24"), {}),
        ('Cars, 15" wheels\n\n' + CLEAN, {}),
        ("Cars,,,\n,,,\n" + CLEAN, {}),
        ("y\n\n" + CLEAN, {}),
        ("Source,cars,by,year\nRows,3\n" + CLEAN, {}),
        ("sep=;\n" + EUROPEAN, {}),
        ("Table of x, y, and z\n% by A; B\n" + EUROPEAN.replace(";", "\t"), {}),
        ("The y of three cars, by size\n" + CLEAN.replace(",", "  ").replace("skylark", '"c, Jr."'), {}),
        (CLEAN.replace(",", "|"), {}),
        (CLEAN.replace("\n", ",\n").replace("corona,", "corona,checked"), {}),
        (CLEAN.replace("3504", '"3,504"').replace("1234.5", '"1,234.5"'), {}),
        (EUROPEAN, {}),
        (EUROPEAN.replace("1234", "1.234").replace("3504", "3.504"), {}),
        (EUROPEAN.replace("1234", "1\xa0234"), {}),
        ("# cars\n" + EUROPEAN.split("\n", 1)[1], {"names": ["y,größe,weight,name"]}),
    ],
)
def test_files_as_people_save_them_give_the_clean_values(read, content, options):
    data = read(content, features=["größe,weight"], **options)
    assert data.X.to_numpy().tolist() == X
    assert data.y.tolist() == Y


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("y,x\n", {}, "no rows"),
        (EUROPEAN, {"sep": ","}, "has more fields.*--sep"),
        ("y:x\n1:2\n", {}, "no column 'y'.*--sep"),
        (EUROPEAN, {"decimal": "."}, "line 3, column 'y': '15,5'.*--decimal"),
        ("# made by a, b\nCars\n\n" + CLEAN, {"target": "z"}, "no column 'z'.* It has 'y', 'größe'"),
        ("a,b,label\n1,2,y\n3,4,n\n5,6,n\n", {}, "no column 'y'.* It has 'a', 'b', 'label'"),
        ("y,x\n1,5%\n2,0.05\n", {}, "line 3.*'0.05' is not in the unit of '5%'"),
        ("y,x\n1,$5\n2,€5\n", {}, "line 3.*not in the unit"),
        ("y,x\n1,$5\n2,$6\n3,free\n", {}, "line 4.*'free' is not a number"),
        ("y;x;z\n1,5;1.234;2.5\n", {}, "'1.234' may be a decimal"),
        ("y;x;ip\n1;1.234;192.168.100.200\n", {"ignore": ["ip"]}, "'1.234' may be a decimal"),
        ('y,x,tags\n1,1.234,"1,2"\n', {}, "'1.234' may be a decimal"),
        (gzip.compress(CLEAN.encode()), {}, "is a binary file. Unpack"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", {}, "is a binary file. Unpack"),
        (CLEAN.encode("utf-16"), {}, "line 1 is not utf-8.*--encoding utf-16"),
        (CLEAN.encode("cp1252"), {}, "line 1 is not utf-8.*--encoding"),
        (b"y,x\n1,2\n3,4\x005\n", {}, "line 3 holds a NUL"),
        ("y,x\n0,1,2\n0,3,4\n", {}, "line 2 has more fields"),
        ("y,x,\n1,2,\n3,1,234,\n", {"features": ["x"]}, "line 3 has more fields"),
        ("y,x,\n1,2,\n3,1,e\n", {}, r"column 3 \(unnamed\).*--ignore ''"),
        ('y,x,n\n1,2,"a\nb"\n\n3,1,234,c\n', {}, "line 5 has more fields"),
        ("y,x,z\n1,2,3\n4,6\n", {"features": ["x"]}, "line 3 has 2 field"),
        ('y,x,n\n1,2,a\n3,4,"b\n5,6,c\n', {}, "line 3: a quote"),
        ('y,x,n\n1,2,"a\n3,4,b\n5,6,"c\n7,8,d\n', {"features": ["x"]}, "line 2: a quote"),
        ("y,x,x\n1,2,3\n", {}, "columns 2 .* and 3 .* same name"),
        ("y,x,Y\n1,2,3\n", {"features": ["x"]}, "columns 1 .* and 3 .* same name"),
        (",y,x\n7,1,2\n3,3,4\n", {}, "column 1 .* saved index.*--ignore ''"),
        ("Unnamed: 0,y,x\n7,1,2\n3,3,4\n", {}, "saved index"),
        ("y,x,nr\n1,2,3\n1,2,1\n1,2,2\n1,2,5\n1,2,4\n", {}, "'nr'.* saved index"),
        ("18,11.5\n15,7\n", {"target": "18"}, "no header"),
        ("1,2,cat\n3,4,cat\n", {"target": "cat", "classify": True}, "no header"),
        (CLEAN, {"features": ["weight,Y"]}, "lists the target"),
        (CLEAN, {"features": ["weight,WEIGHT"]}, "twice"),
        (CLEAN, {"target": None}, "--target.*'größe'"),
        (CLEAN, {}, "line 2, column 'name': 'chevelle'.*nearly every row has a level.*--ignore 'name'"),
        ("y,x\ncat,1\n", {}, "choose a classifier"),
        ('y,x\n1,"1,234"\n', {}, "may be a decimal, or 1234.*--decimal '.' or --decimal ','"),
        ('y,x\n1,"1,5"\n', {"thousands": ","}, "'1,5' is not a number"),
        ("y;x\n1;1.000\n", {}, "may be a decimal, or 1000"),
        ("y;x\n1;980\n2;1.234\n", {"sep": ";"}, "line 3.* may be a decimal, or 1234"),
        ("y,x\n1,2\n2,inf\n", {}, "line 3, column 'x': 'inf'"),
        ("y,x\n1,1e999\n", {}, "line 2.* not finite"),
        ("y,x\n1,1_000\n", {}, "not a number"),
        (
            't\n\ny,x,n\n1,2,"a\nb"\n\n3,?,c\n',
            {"skip_rows": 1, "features": ["x"]},
            "line 7, column 'x'.*--drop-missing",
        ),
        ("y,x\n1,\n2,\n", {"drop_missing": True}, "every row lacks.*'x'"),
        ("y,x,w\n1,2,1\n3,4,-1\n", {"weights": "w"}, "line 3, column 'w'"),
        ("y,x\ncat,1\nCat,2\n", {"classify": True}, r"line 3.*'Cat'.*'cat' \(line 2\).*--merge-labels"),
        ("y,x\nsea bass,1\nsea  bass,2\n", {"classify": True}, "--merge-labels"),
        ("y,x\ncat,1\n?,2\n", {"classify": True}, "line 3.*missing"),
        ("y,x\n0,1\nNA,2\n1,3\n", {"classify": True}, "line 3.*missing"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_name_and_the_remedy(read, content, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        read(content, **options)
    assert "data.csv" in str(caught.value) or "--features" in str(caught.value)


def test_points_are_decimal_where_the_file_or_the_user_shows_it(read):
    assert read("y,x\n1,1.234\n").X["x"].tolist() == [1.234]
    assert read("y;x\n1.5;1.234\n", sep=";").X["x"].tolist() == [1.234]
    assert read("y;x\n1;1.234\n", sep=";", decimal=".").X["x"].tolist() == [1.234]


def test_only_rows_that_lack_a_value_in_use_are_dropped(read):
    content = "y,x,w,note\n1,2,3,\n4,n/a,1,a\n?,5,1,b\n6,-999,1,c\n2,2,2\n7,8,9,NA\n"
    with pytest.warns(UserWarning, match="dropped 4 of 6 rows"):
        data = read(content, ignore=["note"], weights="w", missing=["-999"], drop_missing=True)
    assert (data.X.to_dict("list"), data.y.tolist(), data.weights.tolist()) == ({"x": [2, 8]}, [1, 7], [3, 9])


@pytest.mark.parametrize("label", ["NA", "None"])
def test_a_label_that_could_mean_missing_is_a_class_until_the_user_says_otherwise(read, label):
    content = f"y,x\nEU,1\n{label},2\nUS,3\n"
    with pytest.warns(UserWarning, match=f"line 3.*'{label}' is taken as a class"):
        assert read(content, classify=True, drop_missing=True).y.tolist() == ["EU", label, "US"]
    with pytest.warns(UserWarning, match="dropped 1"):
        assert read(content, classify=True, drop_missing=True, missing=[label]).y.tolist() == ["EU", "US"]


def test_spellings_of_one_label_are_one_class(read):
    assert read("y,x\n é,1\ne\u0301 ,2\n", classify=True).y.tolist() == ["é", "é"]
    assert read("y,x\n1,1\n1.0,2\n10,3\n", classify=True).y.tolist() == [1, 1, 10]
    assert read("y,x\nCat,1\ncat,2\n", classify=True, merge_labels=True).y.tolist() == ["cat", "cat"]


def test_categorical_takes_text_that_would_be_refused(read):
    data = read("y,x,doors\na,1,2\nb,2,5more\n", classify=True, categorical=["Doors"])
    assert (data.X["doors"].tolist(), data.categorical) == (["2", "5more"], (1,))


def test_unusual_names_can_be_chosen(read):
    assert read("0,1,2\n5,6,7\n", target="2").y.tolist() == [7]
    assert read("y,900,902\n5,6,7\n").X.to_dict("list") == {"900": [6], "902": [7]}
    assert read('y,"size, cm",z\n5,6,7\n', features=["size, cm"]).X.to_dict("list") == {"size, cm": [6]}
    assert read(",y,x\n0,6,7\n", ignore=[""]).X.to_dict("list") == {"x": [7]}


def test_a_test_file_is_matched_by_name(tmp_path):
    (tmp_path / "a.csv").write_text("y,a,b,w\n1,2,3,1\n")
    (tmp_path / "b.csv").write_text("B,other,A,Y\n6,text,5,4\n")
    _, test = read_datasets(DataOptions(tmp_path / "a.csv", "y", weights="w"), False, tmp_path / "b.csv")
    assert (test.X.to_dict("list"), test.y.tolist()) == ({"a": [5], "b": [6]}, [4])


def test_parquet_keeps_its_types_and_its_index_out_of_the_features(read):
    frame = pd.DataFrame({"y": pd.Categorical(["a", "b", "a"]), "x": [0.1, 2, 3], "n": [4, 5, 6]}, index=[7, 3, 9])
    data = read(frame, classify=True, name="a.parquet")
    assert (data.X.to_dict("list"), data.y.tolist()) == ({"x": [0.1, 2, 3], "n": [4, 5, 6]}, ["a", "b", "a"])
    for change, options, message in [
        ({"n": pd.array([4, None, 6], dtype="Int64")}, {}, "row 2, column 'n'.*missing"),
        ({"y": ["a", "b", None]}, {}, "row 3, column 'y'.*missing"),
        ({"x": [1, np.inf, 3]}, {}, "row 2.*not finite"),
        ({"x": ["1", "2", "3"]}, {}, "not stored as a number"),
        ({}, {"sep": ";"}, "--sep has no effect"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(frame.assign(**change), classify=True, name="a.parquet", **options)


def test_auto_data_match_pandas(reference):
    path = reference / "isl_auto.csv"
    data, _ = read_datasets(DataOptions(path, "MPG", ignore=["name"]), False)
    expected = pd.read_csv(path)
    np.testing.assert_array_equal(data.X, expected.drop(columns=["mpg", "name"]))
    np.testing.assert_array_equal(data.y, expected["mpg"])


@pytest.mark.parametrize(
    ("gap", "options"),
    [
        ("-999.0", {"missing": ["-999"]}),
        ("-999,00", {"missing": ["-999"], "decimal": ","}),
        ("WEISS", {"missing": ["weiß"]}),
    ],
)
def test_a_missing_value_is_known_however_it_is_spelt(read, gap, options):
    with pytest.warns(UserWarning, match="dropped 1 of 3"):
        rows = read(f"x;y\n5;1\n{gap};2\n7;3\n", sep=";", drop_missing=True, **options)
    assert rows.X["x"].tolist() == [5, 7]


@pytest.mark.parametrize(
    ("content", "x", "y"),
    [
        ("# note\n# made by a, b\n# more\nx,y\n1,2\n3,4\n", [1, 3], [2, 4]),
        ("Sales, 2024\n\nx,y\n1,2\n3,4\n", [1, 3], [2, 4]),
        ('x y who\n1 2 "a"\n3 7 "c, Jr."\n', [1, 3], [2, 7]),
        ("x,y,\n2,5,\n3,7,e\n", [2, 3], [5, 7]),
        ("x;y\n1,5;2\n2,5;3\n", [1.5, 2.5], [2, 3]),
        ("x;y\n1.000;2,5\n980;3\n", [1000, 980], [2.5, 3]),
        ('x,y\n"1,000",2.5\n980,3\n', [1000, 980], [2.5, 3]),
        ("x,y\n11.1%,-2%\n5%,3 %\n", [11.1, 5], [-2, 3]),
        ('x,y\n$0.70,-$2\n"$1,200.50",$-3\n', [0.7, 1200.5], [-2, -3]),
        ("x;y\n0,70 €;1\n1.200,50 €;2\n", [0.7, 1200.5], [1, 2]),
        ('x,y\n"38,041,754",1\n"2,880",2\n', [38041754, 2880], [1, 2]),
    ],
)
def test_small_files_need_no_option(read, content, x, y):
    data = read(content, features=["x"])
    assert (data.X["x"].tolist(), data.y.tolist()) == (x, y)


def test_text_that_looks_like_a_comment_or_an_amount_stays_text(read):
    assert read("# 1,5\n# 2,6\n", names=["y,x"], classify=True).y.tolist() == ["# 1", "# 2"]
    assert read("# of rooms,y\n3,y\n4,n\n", classify=True).X.to_dict("list") == {"# of rooms": [3, 4]}
    data = read("y;x\n10%;1,2\n20%;1,3\n", classify=True, categorical=["x"])
    assert (data.X["x"].tolist(), data.y.tolist()) == (["1,2", "1,3"], ["10%", "20%"])


def test_one_message_gives_every_option_that_a_file_needs(read):
    content = "1,500;2,250\n3,500;4,250\n"
    with pytest.raises(ValueError, match=r"--no-header.*--sep ';'.*--decimal ','"):
        read(content, target="2")
    assert read(content, target="2", no_header=True, sep=";", decimal=",").y.tolist() == [2.25, 4.25]


SHOPS = "shop,x,y\na,2,5\nb,1,4\nc,3,7\nd,4,8\n"


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (SHOPS + "Total,10,24\n", 6),
        (SHOPS + "GRAND TOTAL:,,24\n", 6),
        (SHOPS + ",Sum,24\n", 6),
        (SHOPS + "Average,2.5,6\n", 6),
        (SHOPS + "Yhteensä,10,24\n", 6),
        (SHOPS.replace("a,", "All shops,10,24\na,"), 2),
        (SHOPS.replace("c,", "Subtotal,3,9\nc,") + "Subtotal,7,15\nTotal,10,24\n", 8),
    ],
)
def test_a_total_is_no_case(read, content, line):
    with pytest.raises(ValueError, match=f"line {line} .* sums up the other rows.*--drop-totals"):
        read(content, ignore=["shop"])
    data = read(content, ignore=["shop"], drop_totals=True)
    assert (data.X["x"].tolist(), data.y.tolist()) == ([2, 1, 3, 4], [5, 4, 7, 8])


@pytest.mark.parametrize(
    "rows",
    ["Shell,2,5\nEsso,1,4\nTotal,4,3\n", "a,1,2\nb,2,4\nc,3,6\n", "poor,1,2\naverage,2,4\ngood,3,6\n"],
)
def test_a_word_alone_or_a_chance_sum_makes_no_total(read, rows):
    assert len(read("shop,x,y\n" + rows, ignore=["shop"]).y) == 3


def test_stata_arff_and_a_named_index_give_their_columns(tmp_path):
    frame = pd.DataFrame({"x": [0.5, np.nan, 3, 4], "doors": pd.Categorical(["2", "4", None, "2"]), "y": [1, 2, 3, 5]})
    frame.to_stata(tmp_path / "a.dta", write_index=False)
    frame.set_index("x").to_parquet(tmp_path / "a.parquet")
    frame.set_index(["x", "doors"]).to_parquet(tmp_path / "b.parquet")
    frame.set_index("y", drop=False).to_parquet(tmp_path / "c.parquet")
    (tmp_path / "a.arff").write_text(
        "% cars\n@relation cars\n@attribute x real\n@attribute doors {2,4}\n@attribute y integer\n"
        "@data\n0.5,2,1\n?,4,2\n3,?,3\n4,2,5\n"
    )
    for name in "a.dta", "a.parquet", "b.parquet", "c.parquet", "a.arff":
        data, _ = read_datasets(DataOptions(tmp_path / name, "y", impute=True), False)
        assert data.X.fillna({"x": -1, "doors": "?"}).to_dict("list") == {"x": [0.5, -1, 3, 4], "doors": list("24?2")}
        assert data.y.tolist() == [1, 2, 3, 5]


def test_numbers_of_which_stata_names_a_few_are_no_levels(tmp_path):
    frame = pd.DataFrame({"age": [20, 30, 30, 20, 99, 20], "y": range(6)})
    frame.to_stata(tmp_path / "a.dta", write_index=False, value_labels={"age": {99: "refused"}})
    with pytest.raises(ValueError, match="row 5, column 'age': 'refused'"):
        read_datasets(DataOptions(tmp_path / "a.dta", "y"), False)
    data, _ = read_datasets(DataOptions(tmp_path / "a.dta", "y", missing=["refused"], impute=True), False)
    np.testing.assert_array_equal(data.X["age"], [20, 30, 30, 20, np.nan, 20])


@pytest.mark.parametrize("name", ["a.dta", "a.arff", "a.parquet"])
def test_a_file_that_is_not_what_its_ending_says_is_refused(read, name):
    with pytest.raises(ValueError, match=f"{name} cannot be read as a"):
        read(CLEAN, name=name)


def test_a_test_file_has_the_notation_of_the_training_file(tmp_path):
    (tmp_path / "a.csv").write_text("y;x\n1,5;2.000\n")
    (tmp_path / "b.csv").write_text("Held out\ny;x\n2;3.000\n")
    assert read_datasets(DataOptions(tmp_path / "a.csv", "y"), False, tmp_path / "b.csv")[1].X["x"].tolist() == [3000]


@pytest.mark.parametrize("options", [{"ignore": ["tags"]}, {"categorical": ["tags"]}])
def test_a_column_that_is_not_read_as_numbers_does_not_decide_the_decimal_mark(read, options):
    with pytest.raises(ValueError, match="may be a decimal, or 1125"):
        read("x;y;tags\n1.125;2;1,2\n2.125;4;2,3\n3.125;6;1,3\n", **options)
    assert read('x,y,tags\n1.125,2,"1,2"\n2.125,4,"2,3"\n', **options).X.x.tolist() == [1.125, 2.125]


@pytest.mark.parametrize(
    "rows",
    [
        "N,1,3\nN,2,4\nN Total,3,7\nS,3,5\nS,5,11\nS Total,8,16\n",
        "N,1,3\nN,2,4\nSubtotal,3,7\nS,3,5\nS,5,11\nSubtotal,8,16\nTotal,11,23\n",
        "N,1,3\nN,2,4\nS,3,5\nS,5,11\nTotal,10,21\n",
    ],
)
def test_subtotals_and_an_outdated_total_are_no_cases(read, rows):
    with pytest.raises(ValueError, match="--drop-totals"):
        read("g,x,y\n" + rows, features=["x"])
    assert read("g,x,y\n" + rows, features=["x"], drop_totals=True).y.tolist() == [3, 4, 5, 11]


def test_a_row_that_may_be_commented_out_is_not_taken_in_silence(read):
    table = "who,x,y\nA,1,2\nB,2.5,5\n# D,4,99\nE,5,10\n"
    with pytest.raises(ValueError, match="line 4 starts as a comment does"):
        read(table, ignore=["who"])
    assert read(table.replace("# D", '"# D"'), ignore=["who"]).y.tolist() == [2, 5, 99, 10]


def test_labels_that_differ_by_a_final_zero_stay_apart(read):
    assert read("v,y\n" + "1.1,1\n1.10,5\n1.2,9\n" * 2, categorical=["v"]).X.v.tolist() == ["1.1", "1.10", "1.2"] * 2
