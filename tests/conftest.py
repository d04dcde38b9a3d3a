"""Fixtures for every test."""

import os
from collections.abc import Generator
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_configure(config: pytest.Config) -> None:
    """Workers already fill the cores, so each starts with one thread."""
    if config.getoption("numprocesses", None):
        from segment.cohort.tasks import SINGLE_THREAD_ENVIRONMENT

        os.environ.update(SINGLE_THREAD_ENVIRONMENT)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    return _fail_if_skipped_in_ci((yield))


def _fail_if_skipped_in_ci(report):
    """CI has the real scans, a browser and Dask, so a skip there means that it is broken."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"CI may skip nothing. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def shared() -> Path:
    """The real scans, which are kept beside the repository."""
    if not SHARED.is_dir():
        pytest.skip(f"The real scans are not at {SHARED}.")
    return SHARED


@pytest.fixture(scope="session")
def heads(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Four scans of one simulated head at 2.5 mm, `sub-001_T1w.nii.gz` on. Do not edit them."""
    from segment.io.images import write_image
    from segment.simulate import Person, Protocol, anatomy_from, build_body, scan_body

    directory = tmp_path_factory.mktemp("heads")
    body = build_body(anatomy_from(None, 1), Person(1))  # the slow part, so it is done once
    for n in range(1, 5):
        head = scan_body(body, Protocol("t1", (2.5, 2.5, 2.5)), n)
        write_image(head.image, directory / f"sub-{n:03}_T1w.nii.gz")
    return directory
