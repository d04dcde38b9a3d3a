"""One simulated person, built once."""

from dataclasses import replace
from functools import cache

import pytest

from segment.pipeline.measure import segment_scan
from segment.preprocessing.inputs import ScanInputs
from segment.simulate import Person, Protocol, anatomy_from, build_body, scan_body

PERSON = Person(5, narrowing=0.25)


@pytest.fixture(scope="session")
def anatomy():
    return anatomy_from(seed=500)


@pytest.fixture(scope="session")
def scan(anatomy):
    """`scan(seed, person={...}, **protocol)`: that person at 2 mm, with any changes."""
    body = cache(lambda person: build_body(anatomy, person))

    def scanned(seed=1, person=None, **protocol):
        settings = Protocol(**{"voxel_mm": (2, 2, 2), **protocol})
        return scan_body(body(replace(PERSON, **(person or {}))), settings, seed)

    return scanned


@pytest.fixture(scope="session")
def head(scan):
    return scan()


@pytest.fixture(scope="session")
def raw(head):
    return segment_scan(ScanInputs(head.image))


@pytest.fixture(scope="session")
def masked(head):
    return segment_scan(ScanInputs(head.image, mask=head.truth.cavity))
