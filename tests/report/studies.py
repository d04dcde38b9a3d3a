"""Simulated cohort tables with known effects."""

import numpy as np
import pandas as pd

from segment.results import BOXES

BOX_FEATURES = [f"{box}_csf_fraction" for box in BOXES]


def build_study(participant_count=60, effect_sd=0.0, groups=("control", "patient"), seed=0):
    """The last group has more CSF in the four front boxes, and a smaller left hippocampus."""
    rng = np.random.default_rng(seed)
    group_index = np.arange(participant_count) % len(groups)
    shift = effect_sd * (group_index == len(groups) - 1)
    noise = rng.normal(size=(len(BOXES) + 2, participant_count))
    return pd.DataFrame(
        {
            "participant_id": [f"p{i}" for i in range(participant_count)],
            "group": np.array(groups)[group_index],
            "age": rng.uniform(50, 85, participant_count).round(1),
            **{
                name: 0.15 + 0.02 * (noise[i] + shift * name.startswith("front"))
                for i, name in enumerate(BOX_FEATURES)
            },
            "hippocampus_left_ml": 4 + 0.2 * (noise[-2] - 2 * shift),
            "evans_index": 0.27 + 0.01 * noise[-1],
        }
    )
