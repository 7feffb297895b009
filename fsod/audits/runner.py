"""`fsod.audit`: run all checks on a run or a study."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fsod.audits import data_checks, energy_checks, metric_checks, model_checks, training_checks
from fsod.audits.context import AuditContext
from fsod.audits.results import Audit, CheckResult, compare_values
from fsod.errors import InputError, format_count
from fsod.records.run import RECORD_FILE, read_record
from fsod.studies.manifest import MANIFEST_FILE, read_manifest
from fsod.utils.paths import PathLike, PathsLike, require_existing_paths, to_path_list

_CHECKS = {
    "origin": model_checks.check_origin,
    "model": model_checks.check_model,
    "energy sums": energy_checks.check_energy_sums,
    "energy source": energy_checks.check_energy_source,
    "score": metric_checks.check_metrics,
    "modules": model_checks.check_modules,
    "separation": data_checks.check_separation,
    "data": data_checks.check_data,
    "task": data_checks.check_task,
    "recipe": training_checks.check_recipe,
    "steps": training_checks.check_steps,
    "predictions": metric_checks.check_predictions,
    "thresholds": metric_checks.check_thresholds,
    "before tuning": metric_checks.check_baseline_ap,
}


def audit(
    run: PathLike, *, data: PathsLike | None = None, weights: PathLike | None = None, rerun: bool = False
) -> Audit:
    """Return the audit of a run or a study. `rerun` also repeats the training and compares the weights.

    `data` and `weights` override the recorded locations. For a study, `data` may be the parent of its datasets.
    """
    directory, data_paths = Path(run), require_existing_paths(data)
    require_existing_paths([run, *to_path_list(weights)])
    if (directory / MANIFEST_FILE).exists():
        return _audit_study(directory, data_paths, weights, rerun)
    if not (directory / RECORD_FILE).exists():
        raise InputError(f"{run}: not a run or a study, because it has no {RECORD_FILE} or {MANIFEST_FILE}")
    return Audit(folder=str(directory), checks=list(_run_checks(directory, data_paths, weights, rerun)))


def _run_checks(directory: Path, data: Sequence[str], weights: PathLike | None, rerun: bool) -> Iterator[CheckResult]:
    try:
        context = AuditContext(directory, data, weights)
        for name, run_check in _CHECKS.items():
            if reason := context.rules.skipped_checks.get(name):
                yield CheckResult.from_skip_reason(name, reason)
            else:
                yield from run_check(context)
        if rerun:
            yield from training_checks.check_rerun(context)
    except (InputError, OSError) as error:
        yield CheckResult.from_mismatches("files", [f"the audit stopped at a missing or malformed file: {error}"])


def _audit_study(directory: Path, data: Sequence[str], weights: PathLike | None, rerun: bool) -> Audit:
    manifest, runs, mismatches = read_manifest(directory), [], []
    finished = [trial for trial in manifest.trials if trial.get_run_directory(directory).exists()]
    for trial in finished:
        run_directory = trial.get_run_directory(directory)
        children = [path for parent in data if (path := Path(parent, trial.dataset)).exists()]
        trial_data = children[:1] or (data[:1] if len(manifest.datasets) == 1 else None)
        try:
            runs.append(audit(run_directory, data=trial_data, weights=weights, rerun=rerun))
            settings = read_record(run_directory).settings
            recorded_options = {key: settings.get(key) for key in trial.run_options}
            mismatches += compare_values(trial.name, recorded_options, trial.run_options)
        except InputError as error:
            mismatches.append(f"{trial.name}: {error}")
    detail = f"the settings match the trials in {format_count(len(runs), 'run')}"
    checks = [CheckResult.from_mismatches("cells", mismatches, detail)]
    if unfinished_count := len(manifest.trials) - len(finished):
        skip_reason = f"{unfinished_count} of {len(manifest.trials)} trials have no run"
        checks.append(CheckResult.from_skip_reason("unfinished cells", skip_reason))
    return Audit(folder=str(directory), checks=checks, runs=runs)
