import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Struct, field

from segment.errors import InputError
from segment.image.volume import Array
from segment.io.documents import DocumentFormat


class Fit(Struct):
    label: str
    coefficients: Array = field(name="rule")
    errors: dict[str, tuple[float, ...]] = {}
    width: float | None = None


def migrate_version_1(document):
    return document | {"label": document["name"]}


STRICT = DocumentFormat(
    kind="fit", content_type=Fit, remedy="Refit.", migrations={1: migrate_version_1}
)
WITH_NAN = DocumentFormat(kind="fit", content_type=Fit, remedy="Refit.", allow_nan=True)


@given(
    label=st.text(st.characters() | st.just("\udce9")),  # as in a file name that is not UTF-8
    values=st.lists(st.floats(allow_infinity=False), min_size=1),
)
def test_any_text_and_numbers_round_trip_as_strict_json(tmp_path_factory, label, values):
    path = tmp_path_factory.getbasetemp() / "fit.json"
    WITH_NAN.write(path, Fit(label, np.array(values), {"se": tuple(values)}))
    assert "rule" in json.loads(path.read_bytes(), parse_constant=pytest.fail)
    actual = WITH_NAN.read(path)
    assert (actual.label, actual.width) == (label, None)
    np.testing.assert_array_equal([actual.coefficients, actual.errors["se"]], [values, values])


def test_an_earlier_version_is_migrated(tmp_path):
    document = {"format": "segment-fit", "format_version": 1, "name": "a", "rule": [1]}
    (tmp_path / "fit.json").write_text(json.dumps(document))
    assert STRICT.read(tmp_path / "fit.json").label == "a"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": "segment-norms"}, "not a fit file"),
        ({"format_version": 3}, "format version 3.*Upgrade"),
        ({"format_version": 1}, "damaged.*name"),
        ({"label": 7}, r"damaged.*\$\.label"),
        ({"rule": [1, None]}, "damaged.*finite"),
        ({"rule": ["1"]}, "damaged.*finite"),
        ({"rule": [[1], [1, 2]]}, "damaged"),
        ({"errors": {"se": [None]}}, "damaged.*null"),
    ],
)
def test_a_foreign_newer_or_damaged_document_raises_with_the_remedy(tmp_path, changes, cause):
    document = json.loads(STRICT.encode(Fit("a", np.ones(2)))) | changes
    (tmp_path / "fit.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"{cause}.*Refit"):
        STRICT.read(tmp_path / "fit.json")
