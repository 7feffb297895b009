import json
import operator
import random
import re
import shutil
from functools import cache, reduce
from itertools import cycle

import pytest
from helpers import edit_json, get_check_names, make_noise_image

import fsod
import yolov8_lite
from energy import EnergyReading, Probe
from fsod.audits import context, runner
from fsod.evaluation.metrics import compute_task_metrics, select_images
from fsod.record_builder import hash_record
from fsod.records.model_metadata import ModelMetadata
from fsod.records.run import read_evaluation_files, write_evaluation_files, write_record
from fsod.utils.device import compute_module_sha256

# No file can verify these. A changed path only skips the checks that need it.
UNVERIFIABLE_FIELDS = r"(settings|asked)\.(data|weights)|base\.path"
UNVERIFIABLE_FIELDS += r"|energy\.(covers|other_cpu_share|assumptions\..*|codecarbon_wh|range_wh.*)"


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def get_failures(run, **options):
    return get_check_names(fsod.audit(run, **options), "failed")


def edit_model(run, mutate):
    detector = yolov8_lite.load(run / "model.safetensors")
    mutate(detector)
    yolov8_lite.save(detector, run / "model.safetensors")
    return detector


def forge_record_checksums(run):
    def update_metadata(detector):
        metadata = ModelMetadata.from_file_metadata(detector.metadata)
        metadata.record_sha256 = hash_record(json.loads((run / "run.json").read_text()), run)
        detector.metadata = metadata.to_file_metadata()

    edit_model(run, update_metadata)


def forge_evaluation(run, record, ground_truth, predictions):
    """Write evaluation files, and a record whose metrics are consistent with them."""
    record.metrics = compute_task_metrics(record.task, ground_truth, predictions, record.class_thresholds)
    record.ef, record.ef50 = (
        value / (1 + record.finetune.wh) for value in (record.metrics.map50_95, record.metrics.map50)
    )
    write_evaluation_files(run, ground_truth, predictions)
    write_record(run, record)


def iterate_fields(value, path=()):
    """Yield each leaf, each list, and the fields of each list's first item."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from iterate_fields(item, (*path, key))
    else:
        yield path, value
        if isinstance(value, list) and value:
            yield from iterate_fields(value[0], (*path, 0))


def mutate_value(value, rng):
    match value:
        case bool():
            return not value
        case int():
            return value + rng.choice([1, 32])
        case float():
            return value * rng.uniform(0.3, 0.8) + 0.001
        case list():
            return value[:-1] if value else ["x"]
    return 1 if value is None else value + "x"


def test_unmodified_run_passes_with_rerun(run_cli, run):
    result = run_cli("audit", run, "--rerun", "--json")
    checks = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
    assert result.status == 0
    assert {name for name, check in checks.items() if check["status"] != "passed"} == {"joules", "rerun cost"}
    assert "backbone: bit-identical" in checks["modules"]["detail"]


def test_default_output_omits_passed_checks(run_cli, run):
    assert re.fullmatch(r"skipped    joules: .*\n13 passed, 1 skipped\n", run_cli("audit", run).stdout)
    assert run_cli("audit", run, "--verbose").stdout.count("\n") == 15


def test_cross_validated_run_passes_rerun(cross_validated_run):
    assert "rerun" in get_check_names(fsod.audit(cross_validated_run, rerun=True), "passed")


def test_run_with_gpu_gaps_passes(train_run, monkeypatch):
    class IntermittentGpuProbe(Probe):
        name, covers, measured, assumptions = "nvml", "a board", True, {}
        is_stalled = cycle([False, True])

        def poll(self, seconds):
            return EnergyReading(gap_reason="stalled") if next(self.is_stalled) else EnergyReading(700 * seconds)

    monkeypatch.setattr("fsod.commands.train.attach_gpu_probe", lambda meter, _: meter.add_gpu(IntermittentGpuProbe()))
    run = train_run(epochs=2, probe="curve")
    assert run.energy.bridged_joules > 0
    assert not get_failures(run)


@pytest.mark.parametrize(("wh", "expected"), [(-1e-18, set()), (-1e-4, {"energy sums"})])
def test_phase_may_be_negative_only_by_rounding(run, wh, expected):
    def transfer_energy(record):
        record["phases"]["folds"]["wh"] += wh
        record["phases"]["score"]["wh"] -= wh

    edit_json(run / "run.json", transfer_energy)
    assert get_failures(run) == expected


@pytest.mark.parametrize("fixture_name", ["trained_run", "cross_validated_run"])
def test_editing_any_verifiable_field_fails(request, tmp_path, fixture_name, monkeypatch):
    run = shutil.copytree(request.getfixturevalue(fixture_name), tmp_path / "run")
    original, rng, undetected = (run / "run.json").read_text(), random.Random(0), []
    monkeypatch.setattr(context, "load_detector", cache(context.load_detector))
    assert fsod.audit(run).passed
    for path, value in iterate_fields(json.loads(original)):
        record, name = json.loads(original), ".".join(map(str, path))
        reduce(operator.getitem, path[:-1], record)[path[-1]] = mutate_value(value, rng)
        (run / "run.json").write_text(json.dumps(record))
        checks = runner._run_checks(run, [], None, rerun=False)  # lazy, so `any` stops at the first failure
        if not re.fullmatch(UNVERIFIABLE_FIELDS, name) and not any(check.status == "failed" for check in checks):
            undetected.append(name)
    assert not undetected


def test_cherry_picked_query_set_fails(run):
    record = fsod.read_record(run)
    record.task.query, record.task.query_scenes = record.task.query[:4], record.task.query_scenes[:4]
    forge_evaluation(run, record, *select_images(*read_evaluation_files(run), range(4)))
    forge_record_checksums(run)
    assert get_failures(run) == {"task"}


def test_forged_predictions_fail(run):
    ground_truth, predictions = read_evaluation_files(run)
    predictions[0].scores[0] = 1.0
    predictions[0].boxes_xyxy[0] += 3
    forge_evaluation(run, fsod.read_record(run), ground_truth, predictions)
    assert get_failures(run) == {"predictions"}


def test_rounding_differences_in_predictions_pass(run):
    edit_json(run / "predictions.json", lambda rows: [row.update(score=row["score"] * (1 + 1e-5)) for row in rows])
    assert "predictions" in get_check_names(fsod.audit(run), "passed")


@pytest.mark.parametrize(
    ("section", "change", "check"),
    [("settings", {"zoom": [1, 1]}, "recipe"), ("asked", {"seed": 9}, "task"), ("training", {"steps": 3}, "steps")],
)
def test_derived_values_fail_despite_forged_checksums(run, section, change, check):
    edit_json(run / "run.json", lambda record: record[section].update(change))
    forge_record_checksums(run)
    assert check in get_failures(run)


def test_derivation_mismatch_is_skipped_for_other_release(run):
    edit_json(run / "run.json", lambda record: record["settings"].update(zoom=[1, 1]))
    edit_json(run / "run.json", lambda record: record["machine"]["packages"].update({"fsod-energy": "0.0.1"}))
    assert "recipe" in get_check_names(fsod.audit(run), "not checked")


@pytest.mark.parametrize("version", [1, 2])
def test_claiming_older_format_fails(run, version):
    edit_json(run / "run.json", lambda record: record.update(format_version=version))
    assert not fsod.audit(run).passed


def test_swapped_model_fails(run, train_run):
    shutil.copy(train_run(shots=1, epochs=1).folder / "model.safetensors", run)
    assert {"model", "origin"} <= get_failures(run)


def test_different_rerun_on_other_cpu_is_skipped(run):
    edit_json(run / "run.json", lambda record: record["machine"].update(cpu="another"))
    edit_json(run / "run.json", lambda record: record["settings"].update(seed=3))
    assert "rerun" in get_check_names(fsod.audit(run, rerun=True), "not checked")


def test_modified_frozen_box_branch_fails(run):
    edit_model(run, lambda detector: detector.detect.box[0].output.bias.data.add_(0.01))
    assert "frozen detect.box" in next(check.detail for check in fsod.audit(run).checks if check.name == "modules")


def test_modified_frozen_buffer_fails_despite_updated_checksums(run):
    detector = edit_model(run, lambda detector: detector.backbone.p1.norm.running_mean.add_(0.5))
    assert {"model", "modules", "predictions"} <= get_failures(run)
    checksums = dict.fromkeys(("sha256_before", "sha256_after"), compute_module_sha256(detector.backbone))
    edit_json(run / "run.json", lambda record: record["modules"]["backbone"].update(checksums))
    assert get_failures(run) - {"thresholds"} == {"modules", "predictions"}


def test_changed_image_and_labels_are_named(run_cli, trained_run, shapes_copy):
    changed_image, relabelled_image = trained_run.task.support[0].path, trained_run.task.query[1].path
    make_noise_image(0).save(shapes_copy / changed_image)
    (shapes_copy / relabelled_image).with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2")
    result = run_cli("audit", trained_run, "--data", shapes_copy)
    assert result.status == 1
    assert f"{changed_image} has changed" in result.stdout
    assert f"labels of {relabelled_image}" in result.stdout


def test_edited_emissions_csv_fails(run, trained_run):
    (run / "emissions.csv").write_text(
        (run / "emissions.csv").read_text().replace(str(trained_run.finetune.seconds), "0.001")
    )
    assert get_failures(run) == {"energy sums"}


def test_moved_inputs_are_skipped_until_located(run, shapes_copy, pretrained_run):
    edit_json(run / "run.json", lambda record: record["settings"].update(data="/absent"))
    edit_json(run / "run.json", lambda record: record["base"].update(path="/absent.pt"))
    result = fsod.audit(run, rerun=True)
    assert result.passed
    assert get_check_names(result, "passed") == {
        "origin",
        "model",
        "energy sums",
        "energy source",
        "score",
        "separation",
        "steps",
    }
    assert get_check_names(fsod.audit(run, data=shapes_copy, weights=pretrained_run), "not checked") == {"joules"}


def test_wrong_base_weights_fail(run):
    assert get_failures(run, weights=run) == {"modules"}


def test_bug_in_check_is_not_reported_as_bad_file(run, monkeypatch):
    monkeypatch.setattr("fsod.audits.model_checks.compare_values", None)
    with pytest.raises(TypeError):
        fsod.audit(run)


@pytest.mark.parametrize("file_name", ["run.json", "ground_truth.json", "predictions.json", "emissions.csv"])
@pytest.mark.parametrize("content", ["", "{}", "[1]", "[{}]", "null"])
def test_malformed_file_fails(run, file_name, content):
    (run / file_name).write_text(content)
    assert get_failures(run)
