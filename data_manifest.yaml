# The scans of a study, for `segment cohort`. This example runs as it is:
#
#   segment simulate -o example --subjects 6
#   segment cohort data_manifest.yaml -o results
#
# Each entry is one scan. Paths are relative to this file, and every value is kept as text, so
# the ID 007 stays 007.
#
#   participant_id   required
#   image            required: a DICOM directory, or a NIfTI, MGZ, Analyze, NRRD or MetaImage file
#   session_id, run  distinguish one participant's scans
#   series           the series number, if a DICOM directory holds several
#   mask             the intracranial mask; without it, the mask is estimated
#   regions          a label image of further regions to measure
#
# Any other key, such as `site` here, becomes a column of the table.
scans:
  - participant_id: sub-001
    image: example/sub-001_T1w.nii.gz
    site: north
  - participant_id: sub-002
    image: example/sub-002_T1w.nii.gz
    site: north
  - participant_id: sub-003
    image: example/sub-003_T1w.nii.gz
    site: north
  - participant_id: sub-004
    image: example/sub-004_T1w.nii.gz
    site: south
  - participant_id: sub-005
    image: example/sub-005_T1w.nii.gz
    site: south
  - participant_id: sub-006
    image: example/sub-006_T1w.nii.gz
    site: south
