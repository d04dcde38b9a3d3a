from hypothesis import given
from hypothesis import strategies as st

from segment.io.columns import build_region_prefixes, flatten_result, get_error_column, parse_column
from segment.results import Region
from tests.builders import build_result


def build_prefixes(names):
    return build_region_prefixes([Region("custom", n, i, 1, 0, 0) for i, n in names.items()])


@given(st.lists(st.text("aA_ 12é海-", max_size=4), min_size=1, max_size=8))
def test_prefixes_are_ascii_identifiers_that_differ_in_more_than_case(names):
    prefixes = build_prefixes(dict(enumerate(names, 1)))
    assert all(prefix.isascii() and prefix.isidentifier() for prefix in prefixes)
    assert len({prefix.lower() for prefix in prefixes}) == len(names)


def test_a_non_latin_name_has_one_prefix_whatever_other_regions_a_scan_has():
    assert build_prefixes({17: "海马 L", 18: "杏仁核 L"}) == ["custom_L_17", "custom_L_18"]
    assert build_prefixes({18: "杏仁核 L"}) == ["custom_L_18"]


def test_every_column_of_a_result_parses_and_has_its_error_column():
    result = build_result(custom=("海马",))
    row = flatten_result(result)
    assert row["custom_1_gm_ml"] == result.volume_ml[-1, 1]
    assert (row["icv_ml"], row["callosal_angle_deg"]) == (1440, 115)
    assert {"hippocampus_left_se_ml", "evans_index_se", "frontal_left_gm_fraction"} <= row.keys()
    for column in row:
        parts = parse_column(column)
        if not parts.is_error and parts.quantity != "percent_icv":
            assert parse_column(get_error_column(column)).is_error
            assert get_error_column(column) in row
    assert parse_column("age") is None
