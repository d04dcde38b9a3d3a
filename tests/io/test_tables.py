import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from segment.errors import InputError
from segment.io.tables import count_censored, read_table, to_numbers, write_tsv


@pytest.fixture
def read(tmp_path):
    def read(text, required=("participant_id",), known=("age",), **options):
        path = tmp_path / "sheet.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path, required, known, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "participant_id,age,Note\n007,71.5,a b\n008,n/a,\n",
        "participant_id\tage\tNote\r\n007\t71.5\ta b\r\n008\tNA\r\n",
        "\ufeffparticipant_id;age;Note\n007;71,5;a b\n008;;\n",
        "sep=;\nParticipant ID;AGE;Note;;\n007;71,5;a b;;\n;;;;\n008;;;;\n",
        'Study, visit 1\n\n participant_id , age , Note\n007 , "71,5", a b\n\n008,,',
        "```csv\nparticipant_id,age,Note\n007,71.5,a b\n008,,\n```\n",
        "participant_id,age,Note\n007,71.5,a b\nparticipant_id,age,Note\n008,,\n",
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(read, text):
    table = read(text)
    assert list(table) == ["participant_id", "age", "Note"]
    assert table["participant_id"].tolist() == ["007", "008"]
    assert table["Note"].tolist() == ["a b", ""]
    np.testing.assert_array_equal(to_numbers(table, "age"), [71.5, np.nan])


def test_rows_are_indexed_by_their_line_in_the_file(read):
    table = read('Title\n\nparticipant_id,note\na,"two\nlines"\n\nb,x\n')
    assert table.index.tolist() == [4, 7]


def test_a_title_is_skipped_when_no_column_is_known(read):
    assert list(read("My regions\nindex,name\n1,pons\n", (), ())) == ["index", "name"]


def test_patterns_choose_the_columns_that_are_kept(read):
    table = read("participant_id,Pons ML,x\na,1,2\n", known=["*_ml"], keep_others=False)
    assert list(table) == ["participant_id", "pons_ml"]


def test_a_workbook_gives_what_its_cells_show(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    sheet = book.create_sheet("scans")
    for row in (["Title"], [], ["Participant_ID", "age"], [7, 71.5], ["008", None]):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "sheet.xlsx")
    table = read_table(tmp_path / "sheet.xlsx", ["participant_id"])
    assert table.to_dict("index") == {
        4: {"participant_id": "007", "age": "71.5"},
        5: {"participant_id": "008", "age": ""},
    }


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "1,500.5"], [1234, 1500.5]),
        (["1.234", "1.500,5"], [1234, 1500.5]),
        (["1.234", "2"], [1.234, 2]),
        (["1 234,5", "\N{MINUS SIGN}1,5e-3"], [1234.5, -0.0015]),
    ],
)
def test_the_column_settles_what_a_comma_means(read, cells, expected):
    table = read("participant_id;age\n" + "".join(f"a;{cell}\n" for cell in cells))
    assert to_numbers(table, "age").tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("participant_id;age\na;1,234\n", "line 2: age '1,234' could be 1234 or 1.234"),
        ("participant_id,age\na,1\nb,old\n", "line 3: age 'old' is not a number"),
        ("participant_id,age\na,inf\n", "'inf' is not a number"),
        ("participant_id,age\na,71,5\n", "line 2: 3 cells under a header of 2"),
        ('participant_id,age\na,"71\nb,72\n', "line 2: a quote is opened"),
        ("participant,age\na,1\n", "no column named participant_id.*Is it participant"),
        ("participant_id,Age,AGE\na,1,2\n", "two columns are named age"),
        ("participant_id,age\n", "no rows"),
        ("\n\n", "is empty"),
        (b"participant_id,age\n\x81\x8d,1\n", "not text in UTF-8"),
        ("participant_id,age\na,60+\n", "'60\\+' is not a number"),
        ("participant_id,age\na,1\nMean,1\nSD,0\n", "line 3: .*'Mean', and 'SD' on line 4"),
        ("participant_id,age\na,1\nTotal (n = 1),1\n", "summary row"),
        ("participant_id,age\na,1\nStd. Dev.,1\n", "summary row"),
        ("participant_id,age\nP01,1\np01,2\n", "line 3: .*'p01' differs from 'P01' on line 2"),
    ],
)
def test_a_faulty_table_is_rejected_with_its_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        to_numbers(read(text), "age")


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.text("ab07 ,;\t\n\r\"'=é", min_size=1).map(str.strip).filter(bool),
            st.floats(-1e30, 1e30),
        ),
        min_size=1,
        max_size=5,
    )
)
def test_what_is_written_reads_back(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "round_trip.tsv"
    names, values = zip(*rows, strict=True)
    write_tsv(path, {"name": names, "value": values})
    table = read_table(path, ["name", "value"])
    assert tuple(table["name"]) == names
    np.testing.assert_allclose(to_numbers(table, "value"), values, rtol=1e-8, atol=1e-300)


def test_writing_does_not_import_pandas(tmp_path):
    script = (
        "import sys; from segment.io.tables import write_tsv;"
        "write_tsv(sys.argv[1], {'a': [1]}); assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.tsv"], check=True)


@settings(max_examples=60)
@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    sites=st.lists(
        st.sampled_from(["Zürich", "São Paulo", "Århus", "é", "±5 µl", "Œuvre €", "“x”", "Leeds"]),
        min_size=1,
        max_size=4,
    ),
    ascii_row_count=st.sampled_from([0, 3000]),
)
def test_text_reads_the_same_in_every_encoding(tmp_path_factory, encoding, sites, ascii_row_count):
    path = tmp_path_factory.getbasetemp() / "encoded.csv"
    expected = ["Leeds"] * ascii_row_count + sites
    path.write_text("id,site\n" + "".join(f"1,{site}\n" for site in expected), encoding=encoding)
    assert read_table(path, ["id"])["site"].tolist() == expected


@given(st.text(st.characters(categories=["L", "N", "S"], exclude_characters="|"), min_size=1))
def test_valid_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "utf_8.csv"
    path.write_text(f"id,site\n1,{text}\n", encoding="utf-8")
    assert read_table(path, ["id"])["site"].tolist() == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("block_bytes", range(8, 24, 2))
def test_a_character_at_the_end_of_a_block_is_decoded(read, monkeypatch, encoding, block_bytes):
    monkeypatch.setattr("segment.io.text.BLOCK_BYTES", block_bytes)
    table = read("id,site\n1,Z€ürich\n".encode(encoding), ["id"])
    assert table["site"].tolist() == ["Z€ürich"]


def test_an_age_capped_as_bids_allows_is_read_as_its_bound_and_counted(read):
    table = read("participant_id,Age\na,89+\nb,71.5\nc,89+\n")
    assert to_numbers(table, "age").tolist() == [89, 71.5, 89]
    assert count_censored(table, "age") == 2


def test_a_dataframe_reads_as_its_file_does():
    frame = pd.DataFrame(
        {"Age": [1.234, np.nan], "site": [1, None], "note": ["1,5", None]},
        index=pd.Index(["007", "008"], name="participant_id"),
    )
    table = read_table(frame, ["participant_id"], ["age"])
    assert table.to_dict("list") == {
        "participant_id": ["007", "008"],
        "age": ["1.234", ""],
        "site": ["1", ""],
        "note": ["1,5", ""],
    }
    np.testing.assert_array_equal(to_numbers(table, "age"), [1.234, np.nan])
    with pytest.raises(InputError, match="The DataFrame: no column named sex"):
        read_table(frame, ["sex"])


def save_workbook(path, merged=(), **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell_range in merged:
            sheet.merge_cells(cell_range)
    book.save(path)
    return path


def test_two_filled_sheets_are_listed_and_either_can_be_chosen(tmp_path):
    path = save_workbook(
        tmp_path / "study.xlsx",
        Controls=[["participant_id", "age"], ["a", 60]],
        Patients=[["ID", "age"], ["b", 70]],
    )
    with pytest.raises(InputError, match=r"'Controls', 'Patients'.*study\.xlsx#Controls"):
        read_table(path, ["participant_id"])
    assert read_table(f"{path}#patients")["age"].tolist() == ["70"]
    assert read_table(path, sheet="Controls")["age"].tolist() == ["60"]
    with pytest.raises(InputError, match="has no sheet 'Other'"):
        read_table(f"{path}#Other")


def test_merged_cells_are_filled_and_a_merged_title_is_skipped(tmp_path):
    rows = [["My study"], ["id", "group", "site"], ["a", "control", 1], ["b", None, 2], ["c"]]
    path = save_workbook(tmp_path / "study.xlsx", ["A1:C1", "B3:B5", "C4:C5"], scans=rows)
    assert read_table(path).to_dict("list") == {
        "id": ["a", "b", "c"],
        "group": ["control"] * 3,
        "site": ["1", "2", "2"],
    }


def test_a_formula_gives_its_saved_result_or_an_error_that_names_the_cell(tmp_path):
    def save_with_result(name, *result):
        with xlsxwriter.Workbook(tmp_path / name) as book:
            sheet = book.add_worksheet()
            sheet.write_column(0, 0, ["id", "a"])
            sheet.write(0, 1, "age")
            sheet.write_formula(1, 1, "=2020-1950", None, *result)
        return tmp_path / name

    assert read_table(save_with_result("saved.xlsx", 70))["age"].tolist() == ["70"]
    blank = save_workbook(tmp_path / "blank.xlsx", scans=[["id", "age"], ["a", "=2020-1950"]])
    for path in (blank, save_with_result("placeholder_zero.xlsx")):
        with pytest.raises(InputError, match="cell B2 holds a formula with no saved result"):
            read_table(path)


@pytest.mark.parametrize("member", ["sheet2.xml", "workbook.xml", "styles.xml", "Types].xml"])
def test_a_damaged_workbook_raises_input_error(tmp_path, member):
    intact = save_workbook(tmp_path / "intact.xlsx", scans=[["id", "age"], *[["a", 1]] * 99])
    with zipfile.ZipFile(intact) as source, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, content[: len(content) // 2 if name.endswith(member) else None])
    with pytest.raises(InputError, match=r"a\.xlsx is not a readable"):
        read_table(tmp_path / "a.xlsx")
