"""The rows for scripts. torch.compile takes seconds for each, so one process measures many."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

from bench.report import Figures, Result, summarise, verdict
from bench.sampling import Samples
from bench.scripts import models
from bench.scripts.models import Case
from bench.targets import Faster, Target, Under, Within

Measured = dict[str, dict[str, list[Samples]]]  # By case, and then by figure.

THREADS = (1, 2)
COMPILE = "torch.compile"
LENGTHS = Case(models.rms_norm, 128, 512)


@dataclass
class ScriptRows:
    """Measures the rows that `wanted` accepts, each of which is one of names()."""

    device: str
    wanted: Callable[[str], bool]
    rounds: int
    seconds: float
    _compile_times: dict[str, float] = field(default_factory=dict)

    def names(self) -> list[str]:
        groups = [f"{kind}/{n}" for n in self._threads() for kind in ("steady", "interpreted")]
        cases = [(group, case) for group in groups for case in models.cases(self.device)]
        cases += [("call", models.TINY), *(("first", case) for case in self._first_cases())]
        cases += [("symbolic", case) for case in self._first_cases()]
        cases += [("lengths", LENGTHS), ("replay", LENGTHS)]
        return [name for pair in cases if self.wanted(name := self._name(*pair))]

    def measure(self) -> Iterator[Result]:
        for threads in self._threads():
            yield from self._steady(threads)
            yield from self._interpreted(threads)
        for name, figures in self._run("steady", 1, self._chosen("call", [models.TINY])).items():
            yield _row(f"script/call/{name}", figures, "compile", COMPILE, Faster(3))
            yield _row(f"script/call/{name}/eager", figures, "eager", "eager")
        for case in self._chosen("first", self._first_cases()):
            yield from self._first(case)
        cases = self._chosen("symbolic", self._first_cases())
        for name, figures in self._run("symbolic", 1, cases).items():
            yield _row(f"script/symbolic/{name}", figures, "static", "static", Within(1.15))
        for case in self._chosen("lengths", [LENGTHS]):
            yield from self._lengths(case)
        for case in self._chosen("replay", [LENGTHS]):
            yield self._replay(case)

    def _threads(self) -> tuple[int, ...]:
        return THREADS if self.device == "cpu" else (1,)

    def _first_cases(self) -> list[Case]:
        return [Case(function, 1024, 1024) for function in models.FUNCTIONS]

    def _name(self, group: str, case: Case) -> str:
        return f"script/{group}/{case.name}"

    def _chosen(self, group: str, cases: list[Case] | None = None) -> list[Case]:
        every = list(models.cases(self.device)) if cases is None else cases
        return [case for case in every if self.wanted(self._name(group, case))]

    def _run(self, task: str, threads: int, cases: list[Case], **settings: str) -> Measured:
        """In a new process, with empty caches unless `settings` name others."""
        if not cases:
            return {}
        command = [sys.executable, "-m", "bench.scripts.worker", task, self.device]
        command += [str(self.rounds), str(self.seconds), *(case.name for case in cases)]
        with _caches() as caches:
            environment = os.environ | {"OMP_NUM_THREADS": str(threads)} | caches | settings
            output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
        measured: Measured = json.loads(output.stdout.splitlines()[-1])
        return measured

    def _steady(self, threads: int) -> Iterator[Result]:
        group = f"steady/{threads}"
        cases = self._chosen(group)
        measured = self._run("steady", threads, cases)
        counted = []
        for case in cases:
            name, figures = self._name(group, case), measured[case.name]
            self._compile_times[case.name] = figures["compile-time"][0][0]
            is_apart = case.function in models.BOUND_BY_MATRIX_PRODUCTS
            floor = Faster(0.9 if self.device == "cpu" else 1)
            row = _row(name, figures, "compile", COMPILE, None if is_apart else floor)
            counted += [] if is_apart else [row]
            yield row
            yield _row(f"{name}/eager", figures, "eager", "eager")
            if "copy" in figures:
                yield _row(f"{name}/copy", figures, "copy", "copy of x")
        if len(counted) > 1:
            ours = _geometric_mean([row.ours for row in counted])
            theirs = _geometric_mean([row.rival for row in counted if row.rival])
            target = Faster(1.25) if self.device == "cpu" else None
            yield verdict(f"script/{group}/geometric-mean", "µs", ours, theirs, target)

    def _interpreted(self, threads: int) -> Iterator[Result]:
        group = f"interpreted/{threads}"
        for name, figures in self._run(
            "interpreted", threads, self._chosen(group), CC="false"
        ).items():
            yield _row(f"script/{group}/{name}", figures, "eager", "eager", Within(2))

    def _first(self, case: Case) -> Iterator[Result]:
        threads = self._threads()[-1]
        ours = self._run("first_script", threads, [case])[case.name]
        cold = summarise(COMPILE, self._run("first_compile", threads, [case])[case.name]["first"])
        name = self._name("first", case)
        first, in_service = (summarise("farcall", ours[key]) for key in ("first", "stage-1"))
        yield verdict(name, "µs", first, cold, Faster(25 if self.device == "cpu" else 10))
        yield verdict(f"{name}/stage-1", "µs", in_service, cold, Faster(2))
        if warm := self._compile_times.get(case.name):
            rival = summarise(f"{COMPILE}, warmed up", [[warm]])
            yield verdict(f"{name}/stage-1/warm", "µs", in_service, rival, None)
        yield verdict(
            f"{name}/meanwhile", "µs", summarise("farcall", ours["meanwhile"]), None, None
        )

    def _lengths(self, case: Case) -> Iterator[Result]:
        with _caches() as caches:
            kept = caches | {"FARCALL_JOB_ID": "bench", "TORCH_COMPILE_JOB_ID": "bench"}

            def run(task: str, seed: int) -> dict[str, list[Samples]]:
                return self._run(task, 1, [case], BENCH_SEED=str(seed), **kept)[case.name]

            # torch needs its first restart to compile for what it has learned, so that is left out.
            runs = [(run("lengths_script", n), run("lengths_compile", n)) for n in range(4)]
        name = self._name("lengths", case)
        ours, theirs = runs[0]
        first = summarise("farcall", ours["all"]), summarise(COMPILE, theirs["calls"])
        yield verdict(f"{name}/first-run", "µs", *first, None)
        restart = summarise("farcall", [ours["calls"][0] for ours, _ in runs[2:]])
        rival = summarise(COMPILE, [theirs["calls"][0] for _, theirs in runs[2:]])
        yield verdict(f"{name}/restart", "µs", restart, rival, Faster(10))
        jobs = summarise("farcall", [[sum(ours["jobs"][0][0] for ours, _ in runs[1:])]])
        yield verdict(f"{name}/restart/compiles", "jobs", jobs, None, Under(1))

    def _replay(self, case: Case) -> Result:
        """Whole processes, from their start to their end."""
        replays, reruns = [], []
        for _ in range(self.rounds):
            with _caches() as caches:
                saved = Path(caches["FARCALL_CACHE_DIR"], "saved")
                settings = caches | {"FARCALL_SAVE_ARGS": str(saved)}
                reruns.append([_time_program(["bench.scripts.smallest"], settings)])
                replays.append([_time_program(["farcall", "replay", *saved.iterdir()], caches)])
        figures = summarise("farcall", replays), summarise("rerun", reruns)
        return verdict(self._name("replay", case), "µs", *figures, Faster(3))


@contextmanager
def _caches() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        yield {
            "FARCALL_CACHE_DIR": f"{folder}/farcall",
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/torch",
        }


def _time_program(words: Sequence[str | Path], settings: dict[str, str]) -> float:
    start = perf_counter()
    subprocess.run([sys.executable, "-m", *words], env=os.environ | settings, check=True)
    return (perf_counter() - start) * 1e6


def _row(
    name: str, figures: dict[str, list[Samples]], key: str, label: str, target: Target | None = None
) -> Result:
    ours, theirs = summarise("farcall", figures["farcall"]), summarise(label, figures[key])
    return verdict(name, "µs", ours, theirs, target)


def _geometric_mean(each: list[Figures]) -> Figures:
    return summarise(each[0].label, [[statistics.geometric_mean(one.p50 for one in each)]])
