import pytest

from segment.errors import InputError
from segment.io.region_names import read_region_names


@pytest.mark.parametrize(
    "text",
    [
        "index\tname\tcolor\n2\tLeft WM\t#fff\n17\tArea 17\t#000\n",
        "\ufeffMy atlas;\r\n\r\nName; INDEX\r\nLeft WM ;2\r\n;\r\nArea 17;17,0\r\n",
        'label,region\n2,"Left WM"\n17,Area 17\n',
        "2,Left WM\n17,Area 17\n",
        "2\tLeft WM\tleft\n17\tArea 17\tboth\n",
        "#No. Label Name:  R G B A\n\n2   Left WM   245 245 245 0\n17\tArea 17\t220 216 20 0\n",
        "2 Left WM 2001\r\n17 Area 17 2002\r\n\r\n",
        "2 Left WM\n17 Area 17\n",
        "2 Left WM 245 245 245\n17 Area 17 220 216 20\n",
        '# IDX R G B A VIS MSH LABEL\n2 255 0 0 1 1 1 "Left WM"\n17 0 9 0 0.5 1 0 "Area 17"',
        "ID,Label,Name\n2,LWM,Left WM\n17,A17,Area 17\n",
        "ID,Label,Name\nw,2,Left WM\na,17,Area 17\n",
    ],
)
def test_every_form_of_list_gives_the_same_names(tmp_path, text):
    (tmp_path / "names").write_text(text, encoding="utf-8", newline="")
    assert read_region_names(tmp_path / "names") == {2: "Left WM", 17: "Area 17"}


@pytest.mark.parametrize("delimiter", ",;\t ")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_number_that_ends_a_name_is_kept(tmp_path, delimiter, encoding):
    text = f"1{delimiter}Left BA 44\n2{delimiter}Aire médiane 45\n"
    (tmp_path / "names").write_text(text, encoding=encoding)
    assert read_region_names(tmp_path / "names") == {1: "Left BA 44", 2: "Aire médiane 45"}


def test_mricrons_aal_list_has_its_116_regions(shared):
    names = read_region_names(shared / "heads/colin27_seg-aal_dseg.txt")
    assert (len(names), names[1], names[116]) == (116, "Precentral_L", "Vermis_10")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("index,name\n1,a\n1,b\n", "line 3: label 1 is named both"),
        ("index,name\n1.5,a\n", "line 2: index '1.5' is not a whole number"),
        ("colour,side\nred,left\n", "no columns named index and name"),
        ("", "empty"),
        ("ID,Label,Name\n1,17,a\n2,53,b\n", "id and label hold different numbers"),
        ("1 255 0 0 pons\n2 0 255 0 vermis\n", "no columns named index and name"),
    ],
)
def test_a_faulty_list_is_rejected_with_its_line(tmp_path, text, cause):
    (tmp_path / "names").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_region_names(tmp_path / "names")
