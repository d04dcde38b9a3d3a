"""The tissue classes and the structures that the U-Net predicts."""

# The first four are the tissues of a result; lesions count as white matter there.
CLASSES = ("csf", "gm", "wm", "other", "lesion")
CSF, GM, WM, OTHER, LESION = range(len(CLASSES))

# The network predicts each structure's share of its tissue, so structures sum to tissues.
STRUCTURES_BY_TISSUE = (
    ("outer_csf", "lateral_ventricle", "temporal_horn", "third_ventricle", "fourth_ventricle"),
    (
        "cerebral_cortex",
        "cerebellum_cortex",
        "hippocampus",
        "amygdala",
        "thalamus",
        "caudate",
        "putamen",
        "accumbens",
    ),
    (
        "cerebral_white_matter",
        "cerebellum_white_matter",
        "brainstem",
        "pallidum",
        "ventral_diencephalon",
    ),
)
STRUCTURES = tuple(name for names in STRUCTURES_BY_TISSUE for name in names)
STRUCTURE_TISSUES = tuple(i for i, names in enumerate(STRUCTURES_BY_TISSUE) for _ in names)
STRUCTURE_SLICES = tuple(
    slice(STRUCTURES.index(names[0]), STRUCTURES.index(names[-1]) + 1)
    for names in STRUCTURES_BY_TISSUE
)
