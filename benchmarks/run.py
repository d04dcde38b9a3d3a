"""Time every feature, through the command line and through Python, beside the floor.

    python benchmarks/run.py [SECTION]...

Tables are printed as Markdown and saved in benchmarks/out/results. The first run also simulates
the scans. The section `peers` needs the `bench` extra.
"""

from pathlib import Path

import cohort
import inputs
import speed
from common import run_sections
from population import write_cohort_table
from timing import (
    SMOKE,
    Feature,
    Target,
    build_python_command,
    build_segment_command,
    create_scratch_directory,
    measure_cost,
    publish_targets,
    time_features,
)

from training.datasets import DATA, TEST_MAPS

COARSE_MM, STANDARD_MM, FINE_MM = (3.5, 3, 2.5) if SMOKE else (2, 1, 0.5)
COHORT_MM = 3  # small scans are the harder test of a cohort's overheads
REGION_COUNT = 40 if SMOKE else 1000
ROW_COUNTS = (60,) if SMOKE else (200, 50_000)
OPTIONS = {"mask": "--mask", "regions": "--regions", "others": "--with", "atlas": "--atlas"}
GROUP_OPTIONS, GROUP_SELECTION = ("--label", "group", "--covariates", "age"), "S('group', ['age'])"
# Command: its options, its module in segment.analysis, the call in Python, and the output.
ANALYSES = {
    "train": (GROUP_OPTIONS, "classifier", f"train(args[0], {GROUP_SELECTION})", "model.json"),
    "evaluate": (GROUP_OPTIONS, "evaluate", f"evaluate(args[0], {GROUP_SELECTION})", "."),
    "groups": (GROUP_OPTIONS, "groups", f"compare_groups(args[0], {GROUP_SELECTION})", "."),
    "norms": (
        ("--covariates", "age"),
        "norms",
        "fit_norms(args[0], S(covariates=['age']))",
        "norms.json",
    ),
    "associate": (("--outcome", "score"), "associate", "associate(args[0], 'score')", "."),
    "harmonize": (("--batch", "site"), "harmonize", "harmonize(args[0], 'site')", "table.tsv"),
}


def build_run_feature(name: str, image: Path, mni: bool = False, **images: Path) -> Feature:
    """One scan with its maps and no report. `images` are arguments of `segment.measure`."""
    options = [word for key, path in images.items() for word in (OPTIONS[key], path)]
    keywords = "".join(f", {key}=args[{i}]" for i, key in enumerate(images, 1))
    code = f"import segment; segment.measure(args[0]{keywords}, mni={mni}).save('.', report=False)"
    paths = [image, *images.values()]
    command = build_segment_command(
        "run", image, "-o", ".", "--no-report", *options, *["--mni"] * mni
    )
    return Feature(name, paths, command, build_python_command(code, *paths))


def build_analysis_feature(command: str, table: Path) -> Feature:
    options, module, call, output = ANALYSES[command]
    imports = (
        f"from segment.analysis.study import Selection as S; import segment.analysis.{module} as m"
    )
    return Feature(
        command,
        [table],
        build_segment_command(command, table, *options, "-o", output),
        build_python_command(f"{imports}; m.{call}.save('{output}')", table),
    )


def time_scans() -> None:
    image = inputs.get_scan(STANDARD_MM)
    report_code = (
        "import segment; m = segment.measure(args[0]); "
        "m.against('builtin', {'age': 60, 'sex': 'F'}).save('.')"
    )
    demo_code = (
        "import segment; from pathlib import Path; "
        "from segment.simulate import files, simulate_head; "
        "segment.measure(files.write_head(simulate_head(), Path(), 'head')).save('.')"
    )
    features = [
        *(
            build_run_feature(f"{mm} mm", inputs.get_scan(mm))
            for mm in (STANDARD_MM, FINE_MM, COARSE_MM)
        ),
        Feature(
            "demo", [], build_segment_command("demo", "-o", "."), build_python_command(demo_code)
        ),
        build_run_feature("--mni", image, mni=True),
        build_run_feature("--mask", image, mask=inputs.get_icv_mask(image)),
        build_run_feature(
            f"--regions, {REGION_COUNT}", image, regions=inputs.get_regions(image, REGION_COUNT)
        ),
        build_run_feature("--atlas", image, atlas=DATA / "heads" / "colin27_seg-aal_dseg.nii.gz"),
        build_run_feature("FLAIR", inputs.get_scan(STANDARD_MM, "flair")),
        build_run_feature("--with a T2", image, others=inputs.get_scan(STANDARD_MM, "t2", seed=1)),
        *(build_run_feature(kind, inputs.convert_scan(image, kind)) for kind in inputs.FORMATS),
        Feature(
            "--age, --sex and the report",
            [image],
            build_segment_command("run", image, "-o", ".", "--age", 60, "--sex", "F"),
            build_python_command(report_code, image),
        ),
    ]
    standard, fine, _, demo, mni, *_, reported = time_features("One scan", features)
    targets = [
        Target(f"{FINE_MM} mm / {STANDARD_MM} mm", fine.seconds / standard.seconds, maximum=5),
        Target(f"{FINE_MM} mm, peak MB", fine.peak_mb, maximum=2000),
        Target("demo / run with its report", demo.seconds / reported.seconds, maximum=3),
        Target("--mni / run", mni.seconds / standard.seconds, maximum=4),
    ]
    publish_targets("One scan: targets", targets)


def time_change() -> None:
    images = [inputs.get_scan(STANDARD_MM, seed=seed) for seed in (0, 1)]
    with create_scratch_directory() as work:
        for index, image in enumerate(images):
            measure_cost(build_run_feature("", image).command_line, work / str(index))
        pair = sorted(work.glob("*/*_volumes.json"))
        features = [
            Feature(
                "compare",
                pair,
                build_segment_command("compare", *pair, "-o", "change.tsv"),
                build_python_command(
                    "import segment; segment.compare(*args).to_csv('change.csv')", *pair
                ),
            ),
            Feature(
                "longitudinal, 2 visits",
                images,
                build_segment_command("longitudinal", *images, "--years", "0,1", "-o", "."),
                build_python_command(
                    "import segment; segment.measure_longitudinal(args, [0, 1], '.')", *images
                ),
            ),
        ]
        time_features("Change", features)


def time_tables() -> None:
    code = (
        "from segment.analysis import classifier as c; "
        "c.classify(c.load_model(args[0]), args[1]).save('classes.tsv')"
    )
    for row_count in ROW_COUNTS:
        with create_scratch_directory() as work:
            paths = [work / "model.json", write_cohort_table(work, row_count)]
            features = [build_analysis_feature(command, paths[1]) for command in ANALYSES]
            measure_cost(features[0].command_line, work)
            command = build_segment_command("classify", *paths, "-o", "classes.tsv")
            features.append(Feature("classify", paths, command, build_python_command(code, *paths)))
            time_features(f"A table of {row_count} rows", features)


def list_heads(voxel_mm: float) -> list[Path]:
    return [inputs.get_scan(voxel_mm, number=n) for n in TEST_MAPS[: 1 if SMOKE else None]]


SECTIONS = {
    "peers": speed.time_simulated_head,
    "scans": time_scans,
    "change": time_change,
    "tables": time_tables,
    "cohorts": lambda: cohort.time_scaling(list_heads(COHORT_MM)),
    "projection": lambda: cohort.project_large_study(list_heads(STANDARD_MM)),
}

if __name__ == "__main__":
    run_sections(SECTIONS, __doc__)
