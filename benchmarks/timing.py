"""Time and peak memory of whole processes, and the tables that hold them.

With SMOKE=1 in the environment every benchmark that is timed shrinks to a check that it runs.
ROUNDS sets how often each command is run.
"""

import compileall
import gzip
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median

import psutil
from common import print_table

from segment.version import __version__
from training.datasets import OUTPUT_DIRECTORY, ROOT

SMOKE = bool(os.environ.get("SMOKE"))
ROUNDS = 1 if SMOKE else int(os.environ.get("ROUNDS", "3"))
TIME_LIMIT_S = 5  # a command that has taken this long in all gets no further round
SAMPLING_S = 0.2  # between looks at the memory of a process and its workers
FLOOR = "floor"
PEERS_SCRIPT = ROOT / "benchmarks" / "peers.py"

# A child inherits its parent's peak memory, so a small process starts the command and times it.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""
RUSAGE_BYTES = 1 if sys.platform == "darwin" else 1024

Command = Sequence[object]  # a program and its arguments; it writes into its working directory


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float  # of the process and its workers together
    disk_mb: float
    runs: int = 1
    messages: str = ""


@dataclass(frozen=True)
class Feature:
    """One piece of work done both ways. Without a `peer` it is set against its floor."""

    name: str
    inputs: Sequence[Path]
    command_line: Command
    python: Command
    peer: Command | None = None


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    minimum: float | None = None
    maximum: float | None = None

    @property
    def is_met(self) -> bool:
        return self.value >= self.minimum if self.maximum is None else self.value <= self.maximum


def build_segment_command(*arguments: object) -> Command:
    return [sys.executable, "-m", "segment", *arguments]


def build_python_command(code: str, *arguments: object) -> Command:
    """`code` finds the arguments in `args`."""
    return [sys.executable, "-c", f"import sys; args = sys.argv[1:]; {code}", *arguments]


def build_script_command(name: str, *arguments: object) -> Command:
    return [sys.executable, ROOT / "benchmarks" / name, *arguments]


def build_peer_command(method: str, image: Path, mask: Path) -> Command:
    interpreter = _find_atropos_interpreter() if method == "atropos" else sys.executable
    return [interpreter, PEERS_SCRIPT, method, image, mask, "."]


@cache
def _find_atropos_interpreter() -> str:
    """Found once, so that the peer's time holds none of uv's."""
    uv = [sys.executable, "-m", "uv"]
    subprocess.run([*uv, "sync", "--quiet", "--script", PEERS_SCRIPT], check=True)
    find = [*uv, "python", "find", "--script", PEERS_SCRIPT]
    return subprocess.check_output(find, text=True).strip()


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def measure_cost(command: Command, directory: Path) -> Cost:
    """Run `command` once in `directory`. If it fails, so does the benchmark."""
    directory.mkdir(parents=True, exist_ok=True)
    arguments = list(map(str, command))
    with create_scratch_directory() as temporary, tempfile.TemporaryFile("w+") as log:
        launcher = psutil.Popen(
            [sys.executable, "-S", "-c", LAUNCHER, *arguments],
            cwd=directory,
            env=_build_environment() | {"TMPDIR": str(temporary)},
            stdout=subprocess.PIPE,
            stderr=log,
        )
        combined_bytes, printed = 0, None
        while printed is None:
            try:
                printed = launcher.communicate(timeout=SAMPLING_S)[0]
            except subprocess.TimeoutExpired:
                with suppress(psutil.NoSuchProcess):
                    family = launcher.children(recursive=True)
                    combined_bytes = max(combined_bytes, sum(p.memory_info().rss for p in family))
        log.seek(0)
        messages = log.read()
    if launcher.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{messages}")
    seconds, largest = map(float, printed.split())
    disk = sum(file.stat().st_size for file in _list_files(directory))
    return Cost(seconds, max(largest * RUSAGE_BYTES, combined_bytes) / 1e6, disk / 1e6, 1, messages)


def time_side_by_side(
    commands: dict[str, Command],
    floor_inputs: Sequence[Path] | None = None,
    rounds: int = ROUNDS,
    time_limit_s: float = TIME_LIMIT_S,
) -> dict[str, Cost]:
    """Median time and highest peak of commands that take turns, each run in an empty directory.

    With `floor_inputs`, the floor of the first command takes its turn too.
    """
    runs: dict[str, list[Cost]] = {}
    with create_scratch_directory() as work:
        if floor_inputs is not None:
            commands = commands | {FLOOR: build_script_command("floor.py", work / "plan.json")}
        for _ in range(rounds):
            for name, command in commands.items():
                earlier = runs.setdefault(name, [])
                if sum(run.seconds for run in earlier) >= time_limit_s:
                    continue
                earlier.append(measure_cost(command, work / "run"))
                if floor_inputs is not None and not (work / "plan.json").exists():
                    _plan_floor(floor_inputs, work / "run", work)
                shutil.rmtree(work / "run")
    return {
        name: Cost(
            median(run.seconds for run in each),
            max(run.peak_mb for run in each),
            each[0].disk_mb,
            len(each),
        )
        for name, each in runs.items()
    }


def time_features(title: str, features: Iterable[Feature], against: str = FLOOR) -> list[Cost]:
    """Publish a row for each feature, and return the costs of the command lines."""
    rows, costs = [], []
    for feature in features:
        commands = {"command line": feature.command_line, "Python": feature.python}
        if feature.peer is None:
            by_command = time_side_by_side(commands, feature.inputs)
        else:
            by_command = time_side_by_side(commands | {against: feature.peer})
        command_line, in_python, other = by_command.values()
        figures = [figure for c in by_command.values() for figure in (c.seconds, round(c.peak_mb))]
        ratios = [c.seconds / other.seconds for c in (command_line, in_python)]
        rows.append([feature.name, *figures, *ratios])
        costs.append(command_line)
    ways = ("Command line", "Python", against.capitalize())
    header = [f"{way}, {unit}" for way in ways for unit in ("s", "MB")]
    publish_table(title, ["Work", *header, *(f"{way} / {against}" for way in ways[:2])], rows)
    return costs


def publish_costs(title: str, costs: dict[str, Cost]) -> None:
    rows = [[name, c.seconds, round(c.peak_mb), c.disk_mb, c.runs] for name, c in costs.items()]
    publish_table(title, ["Process", "Seconds", "Peak MB", "Written MB", "Runs"], rows)


def publish_targets(title: str, targets: Iterable[Target]) -> None:
    rows = [
        [
            target.name,
            target.value,
            f"at least {target.minimum:g}"
            if target.maximum is None
            else f"at most {target.maximum:g}",
            "yes" if target.is_met else "NO",
        ]
        for target in targets
    ]
    publish_table(title, ["Figure", "Measured", "Target", "Met"], rows)


def publish_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table, and save it as JSON with the machine that it was measured on."""
    machine = _describe_machine()
    large = [[round(x) if isinstance(x, float) and x >= 100 else x for x in row] for row in rows]
    print_table(title, header, large)
    directory = OUTPUT_DIRECTORY / ("smoke" if SMOKE else "results")
    directory.mkdir(parents=True, exist_ok=True)
    table = [dict(zip(header, row, strict=True)) for row in rows]
    name = "-".join(re.findall(r"\w+", title.lower()))
    text = json.dumps({"title": title, "machine": machine, "rows": table}, indent=1)
    (directory / f"{name}.json").write_text(text + "\n")


@cache
def _describe_machine() -> str:
    """Printed once, above the first table."""
    processor = platform.processor()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    threads = os.environ.get("OMP_NUM_THREADS")
    machine = (
        f"segment {__version__}, Python {platform.python_version()}, {platform.system()}, "
        f"{processor}, {os.cpu_count()} cores{f', OMP_NUM_THREADS={threads}' if threads else ''}"
    )
    print(f"\n{machine}")
    return machine


@cache
def _build_environment() -> dict[str, str]:
    """As after an install, when no module is compiled anew by each process."""
    compileall.compile_dir(ROOT / "segment", quiet=1)
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def _list_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_file()]


def _plan_floor(inputs: Sequence[Path], written: Path, work: Path) -> None:
    """Keep what a command wrote, unpacked, for its floor to write again."""
    outputs = {}
    for number, file in enumerate(_list_files(written)):
        content = file.read_bytes()
        kept = work / str(number)
        kept.write_bytes(gzip.decompress(content) if file.suffix == ".gz" else content)
        outputs[str(file.relative_to(written))] = str(kept)
    plan = {"inputs": list(map(str, inputs)), "outputs": outputs}
    (work / "plan.json").write_text(json.dumps(plan))
