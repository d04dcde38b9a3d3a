import json
import re

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segment.cohort.sources import read_source, select_participants
from segment.errors import InputError
from segment.io.scans import Scan, build_scan_id

CLEAN = "participant_id,image,age,note\n007,raw/a.nii,61.5,=1+1\n008,raw/b.nii,70,\n"


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="")
    return path


def list_rows(scans):
    return [(s.scan_id, s.participant_id, s.image, s.columns) for s in scans]


def list_ids(scans):
    return [scan.scan_id for scan in scans]


@pytest.fixture
def expected_rows(tmp_path):
    return [
        ("sub-007", "007", tmp_path / "raw/a.nii", {"age": "61.5", "note": "=1+1"}),
        ("sub-008", "008", tmp_path / "raw/b.nii", {"age": "70", "note": ""}),
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.csv", CLEAN),
        ("tabs.tsv", CLEAN.replace(",", "\t")),
        (
            "saved.csv",
            "\ufeffOur study;;;\r\n;;;\r\nParticipant ID; IMAGE ;age;note\r\n"
            " 007;raw\\a.nii;61,5;=1+1\r\n;;;\r\n008;raw\\b.nii;70;\r\n",
        ),
        (
            "data_manifest.yaml",
            "scans:\n- &first {participant_id: 007, image: raw/a.nii, age: 61.5, note: =1+1}\n"
            "- <<: *first\n  participant_id: 008\n  image: raw/b.nii\n  age: 70\n  note:\n",
        ),
    ],
)
def test_every_way_of_saving_a_list_gives_the_same_scans(tmp_path, expected_rows, name, text):
    assert list_rows(read_source(write_file(tmp_path / name, text))) == expected_rows


def test_a_workbook_gives_the_same_scans(tmp_path, expected_rows):
    book = openpyxl.Workbook()
    for line in CLEAN.splitlines():
        book.active.append(line.split(","))
    book.active["D2"].data_type = "s"
    book.save(tmp_path / "scans.xlsx")
    assert list_rows(read_source(tmp_path / "scans.xlsx")) == expected_rows


def test_all_errors_of_a_sheet_are_listed_at_once_with_their_lines(tmp_path):
    sheet = "participant_id,image,Status,ventricles_csf_ml\n1,a\n1,b\n,c\nsub-1,d\n"
    with pytest.raises(InputError) as error:
        read_source(write_file(tmp_path / "s.csv", sheet))
    for message in (
        "the column Status clashes",
        "the column ventricles_csf_ml clashes",
        "line 3: the scan sub-1 is listed twice",
        "line 4: participant_id is empty",
        "line 5: sub-1 would share a directory",
    ):
        assert message in str(error.value)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("s.csv", "participant_id,scan\n1,a\n", "line 1: no column named image"),
        ("m.yaml", "scans:\n- participant_id: 1\n   image: a\n", "line 3: not valid YAML"),
        ("m.yaml", "scans:\n- participant_id: 1\n", "line 2: the entry has no image"),
        ("m.yaml", "scans:\n- participant_id: 1\n  image: a\n  image: b\n", "line 2: .* twice"),
        ("m.yaml", "scans:\n- {participant_id: 1, image: [a, b]}\n", "line 2: image must be one"),
        ("m.yaml", "scans:\n- {participant_id: 1, image: !!python/name:len ''}\n", "no !tag"),
        ("m.yaml", "scans:\n- {participant_id: 1, image: a, icv_ml: 3}\n", "icv_ml clashes"),
        ("s.csv", "participant_id,image\n1,a\nMean,\n", "line 3: .* a summary row"),
        ("s.csv", "participant_id,image\nx,a\nX,b\n", "line 3: .* letter case"),
        ("s.csv", "participant_id,image,Evans_Index\n1,a,0.3\n", "Evans_Index clashes"),
        (
            "m.yaml",
            "scans:\n- {participant_id: x, image: a}\n- {participant_id: X, image: b}",
            "case",
        ),
        ("m.yaml", "", "list under 'scans:'"),
    ],
)
def test_a_broken_source_is_refused_with_the_line(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read_source(write_file(tmp_path / name, text))


def test_thousands_separators_go_where_decimal_commas_become_points(tmp_path):
    sheet = "participant_id;image;dose\n1;a;71,5\n2;b;1.204\n3;c;1.204,25\n"
    scans = read_source(write_file(tmp_path / "s.csv", sheet))
    assert [scan.columns["dose"] for scan in scans] == ["71.5", "1204", "1204.25"]


def test_a_row_with_no_usable_path_fails_alone(tmp_path):
    scans = read_source(
        write_file(tmp_path / "s.csv", "participant_id,image\n1,\n2,C:\\a.nii\n3,a.nii\n")
    )
    assert "names no image" in scans[0].error
    assert "Windows drive" in scans[1].error
    assert not scans[2].error


@given(st.lists(st.text(min_size=1, max_size=300), min_size=2, max_size=2, unique=True))
def test_an_id_cannot_leave_the_output_directory_or_share_one(names):
    directories = [
        Scan(build_scan_id(name), name, "", None, session_id=name).directory for name in names
    ]
    for directory in directories:
        assert re.fullmatch("sub-[A-Za-z0-9+]+/ses-[A-Za-z0-9+]+/anat", directory)
    assert (
        directories[0] != directories[1] or len({name.removeprefix("sub-") for name in names}) == 1
    )


@pytest.fixture
def bids(tmp_path):
    for name in (
        "01/ses-a/anat/sub-01_ses-a_run-1_T1w.nii.gz",
        "01/ses-a/anat/sub-01_ses-a_run-2_T1w.nii.gz",
        "01/ses-a/anat/sub-01_ses-a_run-2_part-phase_T1w.nii.gz",
        "01/ses-a/anat/sub-01_ses-a_T2w.nii.gz",
        "01/ses-b/anat/sub-01_ses-b_acq-fast_T1w.nii",
        "02/anat/sub-02_T1w.nii.gz",
        "02/anat/._sub-02_T1w.nii.gz",
    ):
        write_file(tmp_path / f"sub-{name}")
    write_file(tmp_path / "dataset_description.json", "{}")
    write_file(tmp_path / "participants.tsv", "participant_id\tage\nsub-01\t60\nsub-02\t70\n")
    write_file(tmp_path / "sub-01/sub-01_sessions.tsv", "session_id\tage\nses-a\t61\nses-b\tn/a\n")
    scans = "filename\tage\nanat/sub-01_ses-a_run-2_T1w.nii.gz\t62\n"
    write_file(tmp_path / "sub-01/ses-a/sub-01_ses-a_scans.tsv", scans)
    return tmp_path


def test_each_bids_session_and_run_is_a_row_and_the_most_specific_table_wins(bids):
    assert [(s.scan_id, s.session_id, s.columns["age"]) for s in read_source(bids)] == [
        ("sub-01_ses-a_run-1", "ses-a", "61"),
        ("sub-01_ses-a_run-2", "ses-a", "62"),
        ("sub-01_ses-b_acq-fast", "ses-b", "60"),
        ("sub-02", "", "70"),
    ]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"suffix": "T2w"}, ["sub-01_ses-a"]),
        ({"t1w": {"acquisition": "*"}, "bold": {"task": "rest"}}, ["sub-01_ses-b_acq-fast"]),
        ({"t1w": {"run": [2], "session": "a"}}, ["sub-01_ses-a_run-2"]),
        ({"session": None}, ["sub-02"]),
    ],
)
def test_a_filter_file_chooses_the_images(bids, query, expected):
    assert (
        list_ids(read_source(bids, write_file(bids / "filter.json", json.dumps(query)))) == expected
    )


def test_participants_are_chosen_with_or_without_their_prefix(bids):
    scans = read_source(bids)
    assert (
        list_ids(select_participants(scans, ["02"]))
        == list_ids(select_participants(scans, ["sub-02"]))
        == ["sub-02"]
    )
    with pytest.raises(InputError, match="no participant 03"):
        select_participants(scans, ["03"])


def test_a_plain_directory_gives_its_scans_and_not_its_masks(tmp_path):
    for name in ("a.hdr", "a.img", "b_T1w.mgz", "b_T2w.mgz", "b_mask.nii", "sub-3_run-1_T1w.nii"):
        write_file(tmp_path / name)
    write_file(tmp_path / "participants.tsv", "participant_id\timage\tage\nb\tb_T1w.mgz\t5\n")
    assert [(s.scan_id, s.image.name, s.columns) for s in read_source(tmp_path)] == [
        ("sub-a", "a.hdr", {}),
        ("sub-b", "b_T1w.mgz", {"age": "5"}),
        ("sub-3_run-1", "sub-3_run-1_T1w.nii", {}),
    ]


@pytest.mark.parametrize("name", ["participants.tsv", "sub-01/sub-01_sessions.tsv"])
def test_a_table_that_is_a_dangling_link_is_an_error_that_names_it(bids, name):
    (bids / name).unlink()
    (bids / name).symlink_to("../.git/annex/objects/missing")
    with pytest.raises(InputError, match=f"{name} is a link to a file that is not there"):
        read_source(bids)


def test_a_listed_participant_with_no_image_gets_a_warning(bids, caplog):
    write_file(bids / "participants.tsv", "participant_id\nsub-01\nsub-02\nsub-03\n")
    read_source(bids)
    assert "1 with no matching image, such as 03" in caplog.text


def test_a_plus_in_a_bids_label_is_kept(tmp_path):
    write_file(tmp_path / "sub-a+b/ses-pre+post/anat/sub-a+b_ses-pre+post_T1w.nii")
    (scan,) = read_source(tmp_path)
    assert (scan.scan_id, scan.directory) == ("sub-a+b_ses-pre+post", "sub-a+b/ses-pre+post/anat")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.csv", "participant_id,image,site,age\n1,a.nii,Zürich,89+\n"),
        ("s.yaml", "scans:\n- {participant_id: 1, image: a.nii, site: Zürich, age: 89+}\n"),
    ],
)
def test_windows_encodings_are_read(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding=encoding)
    assert read_source(tmp_path / name)[0].columns == {"site": "Zürich", "age": "89+"}


def test_a_workbook_with_two_sheets_needs_one_to_be_chosen(tmp_path):
    book = openpyxl.Workbook()
    for sheet, participant_id in ((book.active, "a"), (book.create_sheet("Wave 2"), "b")):
        sheet.append(["participant_id", "image"])
        sheet.append([participant_id, "x.nii"])
    book.save(tmp_path / "s.xlsx")
    with pytest.raises(InputError, match="Wave 2"):
        read_source(tmp_path / "s.xlsx")
    (scan,) = read_source(tmp_path / "s.xlsx#Wave 2")
    assert (scan.scan_id, scan.image) == ("sub-b", tmp_path / "x.nii")
