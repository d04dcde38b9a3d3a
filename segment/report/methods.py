"""The methods paragraph of a paper, written for one result."""

from segment.results import STRUCTURE_MEASURES, Result

CONTRAST_NAMES = {
    "t1": "T1-weighted",
    "t2": "T2-weighted",
    "pd": "proton-density",
    "flair": "FLAIR",
}
MASK_SENTENCES = {
    "automatic": "The intracranial mask was estimated automatically, out to the inner table of "
    "the skull.",
    "stripped": "The scan was already skull-stripped, so its remaining voxels were measured and "
    "CSF outside the brain is incomplete.",
}
SUPPLIED_MASK_SENTENCE = "The volume to be measured was supplied as a mask."
REFERENCES = (
    "Tar P (2011). Extended maximum likelihood vs maximum likelihood: error estimates on "
    "quantitative Bayesian priors. Tina memo, University of Manchester.",
    "Thacker NA (2011). Statistical design of quantitative vision systems: beyond likelihood. "
    "Tina memo 2005-008, University of Manchester.",
)


def format_acquisition(result: Result) -> tuple[str, str]:
    """Format the contrast and the voxel size of a result."""
    contrasts = (CONTRAST_NAMES.get(c, c) for c in result.protocol["contrast"].split("+"))
    sizes = (f"{round(mm, 2):g}" for mm in result.protocol["voxel_mm"])
    return " and ".join(contrasts), " \N{MULTIPLICATION SIGN} ".join(sizes) + " mm"


def build_methods_paragraph(result: Result) -> str:
    """Describe how `result` was measured, with its contrast, voxel size and options."""
    contrast, voxel_size = format_acquisition(result)
    # Results of format version 1 were measured without the U-Net, and have no structures.
    has_priors = any(measure.name in STRUCTURE_MEASURES for measure in result.scalars)
    tissue_means = (
        "fixed, relative to white matter, at values pooled over the cohort"
        if result.settings.get("intensities")
        else "estimated from the scan"
    )
    sentences = [
        f"Volumes of cerebrospinal fluid (CSF), grey matter and white matter were measured in "
        f"{contrast} MR images with voxels of {voxel_size}, using segment {result.version}.",
        "The scan was registered to a head atlas." * ("registration" in result.quality),
        MASK_SENTENCES.get(result.settings.get("mask_source", "automatic"), SUPPLIED_MASK_SENTENCE),
        "A U-Net trained on synthetic scans provided anatomical priors for tissues and structures."
        * has_priors,
        f"A bias field was removed, and the mean intensities of the tissues were {tissue_means}.",
        f"{'Under these priors, tissue' if has_priors else 'Tissue'} proportions were fitted by "
        "expectation maximisation (EM) with a partial-volume model and a fixed number of voxels "
        "in each region (Tar, 2011; Thacker, 2011).",
        "Voxels in a lesion mask were excluded from the three tissues."
        * ("lesion_mask" in result.inputs),
        "Hydrocephalus indices were computed from the segmentation, in planes aligned with the "
        "anterior and posterior commissures." * bool(result.index_drawings),
        "Standard errors come from a fitted uncertainty model, which adds systematic terms to the "
        "counting error of the EM fit.",
    ]
    return " ".join(filter(None, sentences))
