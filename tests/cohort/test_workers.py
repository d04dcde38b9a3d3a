"""The executors and their limits, on tasks that stand in for measuring."""

import os
import time
from types import SimpleNamespace

import pytest

from segment.cohort import limits, local
from segment.cohort.cluster import run_on_cluster
from segment.cohort.tasks import Outcome


def build_tasks(function, names):
    """`function` must be local, so that it is pickled by value."""
    return [
        SimpleNamespace(
            name=name, run=lambda n=name: function(n), estimate_memory_bytes=lambda: 100
        )
        for name in names
    ]


def build_crashing_tasks(directory):
    def run_task(name):
        if name == "always" or (name == "once" and not (directory / name).exists()):
            (directory / name).touch()
            os._exit(9)
        return Outcome(measured=os.environ["OMP_NUM_THREADS"] == "1")

    return build_tasks(run_task, ["a", "always", "once", "b"])


def test_a_task_that_crashes_its_worker_fails_alone_and_one_crash_is_retried(tmp_path):
    outcomes = local.run_locally(build_crashing_tasks(tmp_path), 2)
    assert {task.name: outcome for task, outcome in outcomes} == {
        **dict.fromkeys(("a", "once", "b"), Outcome(measured=True)),
        "always": Outcome(failure=local.WORKER_CRASHED),
    }


def test_dask_reassigns_the_tasks_of_a_lost_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    tasks = [task for task in build_crashing_tasks(tmp_path) if task.name != "always"]
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        outcomes = [outcome for _, outcome in run_on_cluster(tasks, cluster.scheduler_address)]
    assert outcomes == [Outcome(measured=True)] * 3
    assert (tmp_path / "once").exists()


def test_tasks_that_do_not_fit_in_memory_together_run_one_at_a_time(tmp_path):
    def run_task(_):
        (tmp_path / "lock").mkdir()  # raises if another task is running
        time.sleep(0.1)
        (tmp_path / "lock").rmdir()
        return Outcome(failure=str(os.getpid()))

    outcomes = [outcome for _, outcome in local.run_locally(build_tasks(run_task, "abc"), 3, 150)]
    assert len(outcomes) == 3
    assert len(set(outcomes)) == 1


def test_slurms_allotment_is_respected(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    assert limits.get_core_limit() == 1
    assert 0 < limits.get_memory_limit() <= 100 * 2**20


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job/step\n",
            {
                "slurm/job/memory.max": "1000000",
                "slurm/job/step/memory.max": "max",
                "slurm/cpu.max": "150000 100000",
                "slurm/job/cpu.max": "max 100000",
            },
        ),
        (
            "4:memory:/slurm/job\n2:cpu,cpuacct:/slurm/job\n0::/\n",
            {
                "memory/slurm/memory.limit_in_bytes": "1000000",
                "memory/slurm/job/memory.limit_in_bytes": "9223372036854771712",
                "cpu,cpuacct/slurm/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/slurm/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/slurm/job/cpu.cfs_quota_us": "200000",
                "cpu,cpuacct/slurm/job/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_limits_of_a_nested_cgroup_are_respected(tmp_path, monkeypatch, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits.loky, "cpu_count", lambda: 64)
    assert (limits.get_core_limit(), limits.get_memory_limit()) == (2, 800_000)
