"""A simulated study: participants with age-related atrophy, and diseases of chosen regions."""

from dataclasses import dataclass

import numpy as np

from segment.errors import InputError
from segment.results import BOXES
from segment.simulate.body import Person

AGES = (20.0, 85.0)
CONTROL = "control"


@dataclass(frozen=True)
class Participant:
    """One row of a simulated study, with the anatomy that follows from it."""

    participant_id: str
    age: float
    sex: str
    group: str
    person: Person


def draw_participants(
    participant_count: int,
    seed: int,
    diseases: tuple[str, ...] = (),
    loss_ml: float = 50,
    ages: tuple[float, float] = AGES,
) -> list[Participant]:
    """Draw participants, assigned in turn to the controls and to each disease.

    Parameters
    ----------
    participant_count, seed
        How many to draw, and the seed of the draws.
    diseases
        Each is named by the boxes in which it causes atrophy: `front`, `back_left`, `front+middle`.
    loss_ml
        The brain volume that each disease removes.
    ages
        The limits of a uniform distribution, in years.
    """
    words = {*box.split("_") for box in BOXES}
    for disease in diseases:
        for part in disease.split("+"):
            if not any(set(part.split("_")) <= set(box.split("_")) for box in BOXES):
                raise InputError(
                    f"The disease {disease!r} names no box. Use {', '.join(sorted(words))}, "
                    "joined by _ to narrow or by + to add."
                )
    groups = (CONTROL, *diseases)
    return [
        _draw_participant(index, seed, groups[index % len(groups)], loss_ml, ages)
        for index in range(participant_count)
    ]


def _draw_participant(
    index: int, seed: int, group: str, loss_ml: float, ages: tuple[float, float]
) -> Participant:
    rng = np.random.default_rng([seed, index, 8])
    age, is_male = round(rng.uniform(*ages), 1), rng.random() < 0.5
    ageing = np.clip((age - 20) / 65 + rng.normal(0, 0.08), 0, 1.2)  # CSF grows faster late in life
    person = Person(
        seed=int(rng.integers(1 << 30)),
        narrowing=float(0.5 - 0.4 * ageing**1.5) if ageing < 1.15 else 0,
        ventricle_growth_ml=float(25 * ageing**2 * rng.lognormal(0, 0.3)),
        atrophy_ml=0 if group == CONTROL else loss_ml,
        atrophy_boxes=() if group == CONTROL else tuple(group.split("+")),
        size=rng.normal(1.02 if is_male else 0.98, 0.02),
    )
    return Participant(f"sub-{index + 1:03}", age, "M" if is_male else "F", group, person)
