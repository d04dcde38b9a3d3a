import pytest
from hypothesis import given
from hypothesis import strategies as st

from segment.analysis.protocol import get_protocol_label, list_protocol_differences
from tests.builders import build_result

BASE = build_result(images=False)
TAGS = {
    "Manufacturer": "Siemens",
    "ManufacturersModelName": "MAGNETOM Vida",
    "SoftwareVersions": "syngo MR XA30",
    "ReceiveCoilName": "Head_32",
    "DeviceHash": "1f2e",
    "NonlinearGradientCorrection": True,
    "MagneticFieldStrength": 3.0,
    "EchoTime": 0.00298,
}
RESPELLINGS = [
    {"Manufacturer": "Siemens Healthineers"},
    {"Manufacturer": "SIEMENS "},
    {"ManufacturersModelName": "MAGNETOM_Vida"},
    {"SoftwareVersions": "syngo_MR_XA30"},
    {"MagneticFieldStrength": 3},
    {"EchoTime": 0.0029799},
    {"voxel_mm": [1.0, 0.99999, 1.0]},
]
OTHER_TAGS = [
    {"Manufacturer": "Philips Medical Systems"},
    {"SoftwareVersions": "syngo MR XA60"},
    {"ReceiveCoilName": "HeadNeck_64"},
    {"DeviceHash": "77aa"},
    {"NonlinearGradientCorrection": False},
    {"ContrastBolusIngredient": "GADOLINIUM"},
    {"InversionTime": 0.9},
    {"EchoTime": 0.004},
    {"voxel_mm": [1.0, 1.0, 1.2]},
    {"contrast": "t1+t2"},
]


def build_tagged_result(tags=None, **changes):
    return build_result(images=False, protocol=BASE.protocol | TAGS | (tags or {}), **changes)


@pytest.mark.parametrize("tags", RESPELLINGS, ids=str)
def test_another_spelling_is_the_same_protocol(tags):
    assert list_protocol_differences(build_tagged_result(), build_tagged_result(tags)) == []


@pytest.mark.parametrize("tags", OTHER_TAGS, ids=str)
def test_a_differing_tag_is_named(tags):
    (difference,) = list_protocol_differences(build_tagged_result(), build_tagged_result(tags))
    assert difference.startswith(next(iter(tags)))


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"settings": {"mask_source": "supplied"}}, "mask_source"),
        ({"settings": {"intensities": {"csf": 0.2, "gm": 0.6}}}, "intensities"),
        ({"settings": {"longitudinal": True}}, "longitudinal"),
        ({"inputs": BASE.inputs | {"lesion_mask": BASE.inputs["image"]}}, "lesion_mask"),
    ],
)
def test_a_differing_setting_is_another_protocol(changes, key):
    a, b = build_tagged_result(), build_tagged_result(**changes)
    assert [difference.split()[0] for difference in list_protocol_differences(a, b)] == [key]
    assert get_protocol_label(a) != get_protocol_label(b)


@given(st.sampled_from(RESPELLINGS + OTHER_TAGS), st.sampled_from(RESPELLINGS + OTHER_TAGS))
def test_labels_are_equal_exactly_when_nothing_differs(first_tags, second_tags):
    a, b = build_tagged_result(first_tags), build_tagged_result(second_tags)
    assert (get_protocol_label(a) == get_protocol_label(b)) == (not list_protocol_differences(a, b))
