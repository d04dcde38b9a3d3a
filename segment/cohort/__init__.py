"""Many scans in, one table out. `run.run_cohort` lists the steps."""
