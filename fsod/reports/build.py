"""`fsod.report`: select the kind of report and its output directory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fsod.errors import InputError
from fsod.records.run import RECORD_FILE
from fsod.reports.components import PAGE_FILE
from fsod.reports.run_report import write_run_report
from fsod.reports.study_report import STUDY_REPORT_FILES, write_study_report
from fsod.studies.manifest import MANIFEST_FILE, read_manifest
from fsod.utils.atomic import write_atomically
from fsod.utils.locks import lock_host
from fsod.utils.paths import PathLike, PathsLike, require_existing_paths, to_path_list


def report(study: PathsLike, out: PathLike | None = None, *, data: PathLike | None = None) -> Path:
    """Write the report of a study, a run or several runs, and return the HTML file.

    `data` is new labelled images to evaluate the runs on, or else their own dataset at a new location.
    """
    if not (directories := list(map(Path, to_path_list(study)))):
        raise InputError("expected a study directory, or one or more run directories")
    require_existing_paths([*directories, *to_path_list(data)])
    default_directory = directories[-1] / ("report" if len(directories) == 1 else "comparison")
    if len(directories) == 1 and (directories[0] / MANIFEST_FILE).exists():
        if data:
            raise InputError(f"--data applies to runs, but {directories[0]} is a study; pass its run directories")
        manifest = read_manifest(directories[0])
        # Plotting would add to the energy reading of a running trial.
        with lock_host(), _stage_report(out, default_directory, STUDY_REPORT_FILES) as staging_directory:
            write_study_report(staging_directory, directories[0], manifest)
    else:
        for directory in directories:
            if not (directory / RECORD_FILE).exists():
                raise InputError(f"{directory} has no {RECORD_FILE}; pass run directories, or exactly one study")
        with _stage_report(out, default_directory, re.escape(PAGE_FILE)) as staging_directory:
            write_run_report(staging_directory, directories, data)
    return Path(out or default_directory, PAGE_FILE)


@contextmanager
def _stage_report(out: PathLike | None, default_directory: Path, generated_names: str) -> Iterator[Path]:
    """`out` must be new. In the default directory, the files that match `generated_names` are replaced."""
    directory, is_rebuild = Path(out or default_directory), not out and (default_directory / PAGE_FILE).exists()
    with write_atomically(directory, is_directory=True, overwrite=is_rebuild) as staging_directory:
        yield staging_directory
        new_names = {path.name for path in staging_directory.iterdir()}
    for path in directory.iterdir():
        if path.name not in new_names and re.fullmatch(generated_names, path.name) and path.is_file():
            path.unlink()
