import os

import pytest

from segment.errors import InputError
from segment.io.atomic import atomic_write, raise_if_overwriting, stage_files, write_text


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    path = tmp_path / "result.tsv"
    path.write_text("earlier")
    with pytest.raises(InputError, match="No space left"), atomic_write(path) as partial:
        partial.write_text("half")
        raise OSError(28, "No space left on device")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "earlier"


def test_missing_directories_are_made(tmp_path):
    with atomic_write(tmp_path / "a" / "b.txt") as partial:
        partial.write_text("whole")
    assert (tmp_path / "a" / "b.txt").read_text() == "whole"


def test_a_file_in_place_of_the_directory_is_named_as_the_cause(tmp_path):
    (tmp_path / "a").touch()
    with pytest.raises(InputError, match="a file has the name"), atomic_write(tmp_path / "a" / "b"):
        pass


def test_an_input_is_recognised_through_a_link(tmp_path):
    (tmp_path / "in").touch()
    (tmp_path / "out").symlink_to(tmp_path / "in")
    with pytest.raises(InputError, match="is an input"):
        raise_if_overwriting([tmp_path / "out"], [tmp_path / "in"])


@pytest.mark.skipif(os.name != "posix", reason="checks POSIX modes")
def test_outputs_and_staging_directories_have_the_default_permissions(tmp_path):
    (tmp_path / "reference").mkdir()
    (tmp_path / "reference/file").touch()
    with stage_files(tmp_path, "s", ["s.txt"]) as staging:
        write_text(staging / "s.txt", "text")
        for directory in (staging, staging.parent):  # on Windows, files inherit from these
            assert directory.stat().st_mode == (tmp_path / "reference").stat().st_mode
    assert (tmp_path / "s.txt").stat().st_mode == (tmp_path / "reference/file").stat().st_mode
