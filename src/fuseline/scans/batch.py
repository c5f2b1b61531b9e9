"""Many scans: shared out among ranks, read one ahead, and taken up where an earlier run has stopped."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fuseline.scans import names
from fuseline.scans.images import Scan
from fuseline.scans.nnunet.pipeline import Pipeline
from fuseline.scans.tasks import Task
from fuseline.settings import read_rank_folder

SCAN_ERRORS = ValueError, OSError, MemoryError
_POLL_SECONDS = 0.2


class Outcome(NamedTuple):
    task: Task
    status: str
    """One of segmented, skipped and failed."""
    seconds: float
    volumes: dict[str, float] | None = None
    error: str | None = None


def is_one_scan(source: Path, output: Path) -> bool:
    return not source.is_dir() or (
        names.is_dicom(source) and bool(names.ending_of(output) or not names.cases_in(source))
    )


def list_tasks(pipeline: Pipeline, source: Path, output: Path, probabilities: bool, preview: bool) -> list[Task]:
    """In the same order on every rank."""
    task = partial(Task, pipeline, probabilities=probabilities, preview=preview)
    if is_one_scan(source, output):
        case = names.case_of(source, len(pipeline.plans.channel_names))
        # The dot in `step_0.5` starts no file's ending.
        result = case.result_in(output) if output.is_dir() or not output.suffix[1:2].isalpha() else output
        names.require_result(result, [], case.paths)
        return [task(case, result)]
    if not (cases := names.cases_in(source)):
        raise FileNotFoundError(f"{source} holds no scans: no {', '.join(names.ENDINGS)} files, and no DICOM series")
    if names.ending_of(output) or output.is_file():
        raise ValueError(f"{source} is a folder of scans, so the output must be a folder too, and not {output}")
    if output.resolve().exists() and source.samefile(output.resolve()):
        raise ValueError(f"in {output}, results would overwrite the inputs or be taken for them; choose another folder")
    return [task(case, case.result_in(output)) for case in cases]


def replaces_named(task: Task, output: Path) -> bool:
    """A file that the command names is replaced, unless it is somebody's image: `*.nii.gz` may have named it."""
    return task.output == output and not task.would_replace_image()


def run_tasks(tasks: Sequence[Task], mine: slice, overwrite: bool) -> Iterator[Outcome]:
    """`mine` is this rank's share."""
    owners = Counter(task.case.name.casefold() for task in tasks)

    def load(task: Task) -> dict[str, float] | tuple[Scan, str]:
        if owners[task.case.name.casefold()] > 1:
            raise ValueError(
                f"{task.case.paths[0].name} shares the name {task.case.name!r} with another scan; rename one"
            )
        names.require_numbering(task.case)
        return task.finished(overwrite) or task.read()

    share = tasks[mine]
    with ThreadPoolExecutor(1, "fuseline reader") as reader:
        loading = [reader.submit(load, task) for task in share[:1]]
        for index, task in enumerate(share):
            loading += [reader.submit(load, following) for following in share[index + 1 : index + 2]]
            yield _outcome(task, loading.pop(0))


def leave_ranks(has_failed: bool) -> None:
    """torchrun ends all ranks once one exits with an error, so such a one waits for the others on its machine."""
    if not (folder := read_rank_folder()):
        return
    name = "fuseline-done"
    with suppress(OSError):
        (folder / name).touch()
        others = [each / name for each in folder.parent.iterdir() if each.name.isdecimal()]
        while has_failed and folder.name.isdecimal() and not all(map(Path.exists, others)):
            time.sleep(_POLL_SECONDS)


def _outcome(task: Task, loading: Future[dict[str, float] | tuple[Scan, str]]) -> Outcome:
    start = time.monotonic()
    try:
        if isinstance(loaded := loading.result(), dict):
            return Outcome(task, "skipped", time.monotonic() - start, loaded)
        volumes = task.run(*loaded)
    except SCAN_ERRORS as error:
        return Outcome(task, "failed", time.monotonic() - start, error=str(error))
    return Outcome(task, "segmented", time.monotonic() - start, volumes)
