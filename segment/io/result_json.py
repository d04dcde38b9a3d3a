"""The schema of `<stem>_volumes.json`, and its migration from format version 1."""

import math
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
from msgspec import Struct, field

from segment.errors import Flag
from segment.image.volume import Array
from segment.io.documents import DocumentFormat, JsonObject
from segment.results import (
    TISSUES,
    Acquisition,
    Covariance,
    FittedModel,
    Histogram,
    IndexDrawing,
    InputRecord,
    Measure,
    Region,
    Result,
    Settings,
)

# The structs below define the stored keys. They are converted to and from the classes of
# `segment.results` by position, so a field can be renamed there without changing the format.


class _StoredFlag(Struct):
    code: str
    message: str


class _StoredMeasure(Struct):
    name: str
    value: float
    se: float
    se_rescan: float
    unit: str
    note: str = ""


class _StoredDrawing(Struct):
    measure: str
    plane_to_world: tuple[tuple[float, ...], ...]
    lines_mm: tuple[tuple[float, float, float, float], ...]


class _StoredRegion(Struct):
    scheme: str
    name: str
    label_index: int | None
    n_voxels: int
    matusita: float
    chi2_per_dof: float


class _StoredHistogram(Struct):
    edges: Array
    counts: Array
    expected: dict[str, Array]


class _StoredCovariance(Struct):
    sources: tuple[str, ...]
    shared: Array
    upper_triangles: list[Array] = field(name="local")  # of each symmetric block, row by row


class StoredResult(Struct, kw_only=True):
    """The content of `<stem>_volumes.json`, in the order in which it is written."""

    version: str
    name: str
    whole_cavity: bool
    voxel_ml: float
    inputs: dict[str, InputRecord]
    # Not typed here, because msgspec drops the keys that a TypedDict does not declare.
    settings: dict[str, Any]
    protocol: dict[str, Any]
    flags: list[_StoredFlag]
    quality: dict[str, float]
    mask_sha256: str | None
    scalars: list[_StoredMeasure]
    index_drawings: list[_StoredDrawing]
    model: dict[str, Any]
    tissues: tuple[str, ...]
    regions: list[_StoredRegion]
    volume_ml: Array
    fraction_se_counting: Array
    histogram: _StoredHistogram
    covariances: dict[str, _StoredCovariance]


def pack_result(result: Result, mask_sha256: str | None) -> StoredResult:
    """Convert a result to its stored form. `mask_sha256` is that of the mask written with it."""
    return StoredResult(
        version=result.version,
        name=result.name,
        whole_cavity=result.whole_cavity,
        voxel_ml=result.voxel_ml,
        inputs=result.inputs,
        settings=dict(result.settings),
        protocol=dict(result.protocol),
        flags=[_StoredFlag(*vars(flag).values()) for flag in result.flags],
        quality=result.quality,
        mask_sha256=mask_sha256,
        scalars=[_StoredMeasure(*vars(measure).values()) for measure in result.scalars],
        index_drawings=[_StoredDrawing(*vars(d).values()) for d in result.index_drawings],
        model=dict(result.model),
        tissues=TISSUES,
        regions=[_StoredRegion(*vars(region).values()) for region in result.regions],
        volume_ml=result.volume_ml,
        fraction_se_counting=result.fraction_se_counting,
        histogram=_StoredHistogram(*vars(result.histogram).values()),
        covariances={
            "total": _pack_covariance(result.total),
            "rescan": _pack_covariance(result.rescan),
        },
    )


def unpack_result(stored: StoredResult) -> Result:
    """Convert the stored form to a result. Raises ValueError if its parts are inconsistent."""
    shape, get_values = (len(stored.regions), len(TISSUES)), msgspec.structs.astuple
    return Result(
        name=stored.name,
        regions=tuple(Region(*get_values(region)) for region in stored.regions),
        voxel_ml=stored.voxel_ml,
        volume_ml=stored.volume_ml.astype(float).reshape(shape),
        fraction_se_counting=stored.fraction_se_counting.astype(float).reshape(shape),
        total=_unpack_covariance(stored.covariances["total"], shape),
        rescan=_unpack_covariance(stored.covariances["rescan"], shape),
        whole_cavity=stored.whole_cavity,
        flags=tuple(Flag(*get_values(flag)) for flag in stored.flags),
        inputs=stored.inputs,
        settings=cast(Settings, stored.settings | msgspec.convert(stored.settings, Settings)),
        protocol=cast(Acquisition, stored.protocol | msgspec.convert(stored.protocol, Acquisition)),
        model=cast(FittedModel, stored.model),
        quality=stored.quality,
        histogram=Histogram(*get_values(stored.histogram)),
        version=stored.version,
        scalars=tuple(Measure(*get_values(measure)) for measure in stored.scalars),
        index_drawings=tuple(IndexDrawing(*get_values(d)) for d in stored.index_drawings),
    )


def parse_result(path: Path) -> Result:
    """Read a result, without its images, from a JSON file of any format version."""
    return unpack_result(RESULT_FORMAT.read(path, validate=unpack_result))


def _pack_covariance(covariance: Covariance) -> _StoredCovariance:
    triangles = [block[np.triu_indices(len(block))] for block in covariance.local]
    return _StoredCovariance(covariance.sources, covariance.shared, triangles)


def _unpack_covariance(stored: _StoredCovariance, shape: tuple[int, int]) -> Covariance:
    blocks = []
    for triangle in stored.upper_triangles:
        size = math.isqrt(2 * len(triangle))
        block, upper = np.empty((size, size)), np.triu_indices(size)
        block[upper] = block.T[upper] = triangle
        blocks.append(block)
    if sum(map(len, blocks)) != math.prod(shape):
        raise ValueError("the covariance does not match the regions")
    shared = stored.shared.astype(float).reshape(*shape, len(stored.sources))
    return Covariance(stored.sources, shared, tuple(blocks))


def _migrate_version_1(document: JsonObject) -> JsonObject:
    """Add the two scalars that follow from the volumes, and rename the mask source `given`."""
    shape = len(document["regions"]), len(TISSUES)
    covariances = []
    for packed in map(document["covariances"].__getitem__, ("total", "rescan")):
        triangles = [np.array(triangle, float) for triangle in packed["local"]]
        stored = _StoredCovariance(packed["sources"], np.array(packed["shared"], float), triangles)
        covariances.append(_unpack_covariance(stored, shape).within_regions[0])
    volume_ml = np.array(document["volume_ml"][0], float)

    def sum_tissues(name: str, weights: Array) -> JsonObject:
        se, se_rescan = (float(np.sqrt(max(weights @ c @ weights, 0))) for c in covariances)
        value = float(weights @ volume_ml)
        return {"name": name, "value": value, "se": se, "se_rescan": se_rescan, "unit": "ml"}

    icv = sum_tissues("icv", np.ones(len(TISSUES)))
    icv["value"] = document["regions"][0]["n_voxels"] * document["voxel_ml"]
    if not document["whole_cavity"]:
        note = "The mask is not the whole intracranial volume."
        icv |= {"value": None, "se": None, "se_rescan": None, "note": note}
    brain = sum_tissues("brain", np.isin(TISSUES, ("gm", "wm")))
    settings = document["settings"]
    if settings.get("mask_source") == "given":
        settings = settings | {"mask_source": "supplied"}
    return document | {"settings": settings, "scalars": [icv, brain], "index_drawings": []}


RESULT_FORMAT = DocumentFormat(
    kind="result",
    content_type=StoredResult,
    remedy="Give a *_volumes.json file, or measure the scan again.",
    migrations={1: _migrate_version_1},
    allow_nan=True,
    version_1_key="covariances",
    indented_keys=("inputs", "settings", "protocol", "flags", "quality", "scalars"),
)
