"""`segment run` beside its peers, as whole processes that alternate. It needs the `bench` extra.

python benchmarks/speed.py [simulated] [colin27]
"""

from pathlib import Path

import inputs
from common import run_sections
from timing import (
    SMOKE,
    Target,
    build_peer_command,
    build_segment_command,
    publish_costs,
    publish_targets,
    time_side_by_side,
)

from training.datasets import DATA, REAL_1MM

TIME_LIMIT_S = 20  # lets all but Atropos have every round
RAW, MASKED, REPORTED = "segment, raw", "segment, masked", "segment, raw, with report"
ATROPOS, OTSU = "N4 + Atropos", "N4 + multi-Otsu"


def time_against_peers(title: str, image: Path) -> None:
    mask, run = inputs.get_icv_mask(image), build_segment_command("run", image, "-o", ".")
    commands = {
        RAW: [*run, "--no-report"],
        MASKED: [*run, "--mask", mask, "--no-report"],
        REPORTED: run,
        ATROPOS: build_peer_command("atropos", image, mask),
        OTSU: build_peer_command("otsu", image, mask),
    }
    costs = time_side_by_side(commands, time_limit_s=TIME_LIMIT_S)

    def compute_ratio(first: str, second: str) -> tuple[str, float]:
        return f"{first} / {second}", costs[first].seconds / costs[second].seconds

    publish_costs(title, costs)
    targets = [
        Target(*compute_ratio(ATROPOS, RAW), minimum=15),
        Target(*compute_ratio(OTSU, MASKED), minimum=1.5),
        Target(*compute_ratio(REPORTED, RAW), maximum=1.5),
        Target(f"{RAW}, peak MB", costs[RAW].peak_mb, maximum=700),
    ]
    publish_targets(f"{title}: targets", targets)


def time_simulated_head() -> None:
    time_against_peers("A simulated head", inputs.get_scan(3 if SMOKE else 1))


def time_colin27() -> None:
    time_against_peers(
        "Colin27", DATA / ("ixi/sub-IXI012_T1w.nii.gz" if SMOKE else REAL_1MM["Colin27"])
    )


if __name__ == "__main__":
    run_sections({"simulated": time_simulated_head, "colin27": time_colin27}, __doc__)
