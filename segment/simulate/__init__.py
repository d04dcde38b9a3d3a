"""Heads with known truth, from a forward model that is independent of the segmentation."""

from segment.simulate.body import Person, build_body
from segment.simulate.head import SimulatedHead, anatomy_from, scan_body, simulate_head
from segment.simulate.scanner import Protocol

__all__ = [
    "Person",
    "Protocol",
    "SimulatedHead",
    "anatomy_from",
    "build_body",
    "scan_body",
    "simulate_head",
]
