"""Cohort tables and results with known effects."""

from functools import cache

import numpy as np
import pandas as pd

from segment.io.columns import flatten_result
from segment.io.tables import write_tsv
from segment.results import BOXES
from tests.builders import build_result

FEATURES = [f"{box}_csf_fraction" for box in BOXES]
IS_FRONTAL = np.arange(12) < 4
BOX_SD = 0.03  # of a box's transformed fraction, between participants


def build_columns(count, effect=0.0, seed=0, classes=("control", "patient"), per_year=0.0):
    """Independent boxes. In the frontal ones, each class is `effect` SDs above the previous."""
    rng = np.random.default_rng(seed)
    index, age = np.arange(count) % len(classes), rng.uniform(20, 80, count).round(1)
    z = rng.normal(size=(count, 12)) + effect * index[:, None] * IS_FRONTAL
    z += per_year * (age[:, None] - 50)
    return {
        "participant_id": np.array([f"{number:04}" for number in range(count)]),
        "group": np.array(classes, dtype=object)[index],
        "age": age,
        "sex": rng.choice(["F", "M"], count),
        **dict(zip(FEATURES, np.sin(0.4 + BOX_SD * z.T) ** 2, strict=True)),
    }


def build_table(*args, **options):
    return pd.DataFrame(build_columns(*args, **options))


def build_cohort(count, seed=0, custom=()):
    """Every column of a cohort table: those of `build_result`, with an SD of 3% in each."""
    rng, row = np.random.default_rng(seed), _flatten_built_result(custom)
    noise = rng.normal(1, 0.03, (count, len(row)))
    table = pd.DataFrame(noise * list(row.values()), columns=list(row))
    leading = build_table(count, seed=seed).drop(columns=FEATURES)
    return pd.concat([leading, table], axis=1).copy()


def build_box_result(csf_fraction, **changes):
    """A result in which every region has the same CSF fraction."""
    region_ml = build_result(images=False).region_ml[:, None]
    fractions = [csf_fraction, 0.6 - csf_fraction, 0.39, 0.01]
    return build_result(images=False, volume_ml=region_ml * fractions, **changes)


def repeat_rows(table, counts):
    return table.loc[table.index.repeat(counts)].reset_index(drop=True)


def save_table(path, columns):
    write_tsv(path, columns)
    return path


def get_codes(result):
    return [flag.code for flag in result.flags]


@cache
def _flatten_built_result(custom):
    return flatten_result(build_result(images=False, custom=custom))
