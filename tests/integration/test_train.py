import errno
import hashlib
import json
import shutil
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from helpers import get_check_names, make_noise_image, write_tree
from PIL import Image
from safetensors.torch import load_file

import fsod
from fsod import InputError, RunError
from fsod.data.synthetic import BASE_CLASSES, generate_shapes_dataset
from fsod.errors import BudgetTooSmallError
from fsod.media.image import read_image
from fsod.records.schema import Metrics
from fsod.training import augmentation, model_selection
from fsod.utils.device import compute_module_sha256
from tools.simulated_rapl import PSYS_AND_MMIO

TRAINED_MODULES = {"det": {"detect"}, "head": {"neck", "detect"}, "full": {"backbone", "neck", "detect"}}


def test_training_from_scratch_converges(pretrained_run):
    assert pretrained_run.base is None
    assert pretrained_run.metrics.map50 > 70


def test_fine_tuning_converges(trained_run):
    assert trained_run.metrics.map50 > 70


def test_lean_converges_on_real_images(shared, coco_weights, tmp_path):
    run = fsod.train(shared / "datasets/ppe", 5, seed=50, weights=coco_weights, out=tmp_path / "run", progress=False)
    assert run.metrics.map50_95 > 35


def test_record_has_consistent_costs(trained_run):
    assert " ".join(trained_run.phases) == "startup index weights load train validate folds thresholds score save"
    assert sum(cost.wh for cost in trained_run.phases.values()) == pytest.approx(trained_run.command.wh)
    assert trained_run.ef == trained_run.metrics.map50_95 / (1 + trained_run.finetune.wh)


def test_record_labels_estimate_with_range(trained_run):
    low_wh, high_wh = trained_run.energy.range_wh
    assert not trained_run.energy.measured
    assert low_wh < trained_run.finetune.wh < high_wh
    assert trained_run.energy.codecarbon_wh > 0


def test_record_has_image_checksums(trained_run, shapes):
    entry = trained_run.task.support[0]
    assert entry.sha256 == hashlib.sha256((shapes / entry.path).read_bytes()).hexdigest()


def test_open_run_equals_returned_run(trained_run):
    assert fsod.open_run(trained_run.folder).model_dump_json() == trained_run.model_dump_json()


def test_run_with_counters_is_measured(train_run, make_powercap_tree, monkeypatch):
    monkeypatch.setattr("energy.probe.STALL_TIMEOUT_SECONDS", 60)  # training may starve the simulator's thread
    with make_powercap_tree(PSYS_AND_MMIO).run_in_real_time():
        run = train_run(epochs=4)
    assert run.energy.measured
    assert run.finetune.wh * 3600 == pytest.approx(run.energy.domains["package-0"])
    assert fsod.audit(run).passed


@pytest.mark.parametrize("recipe", ["lean", "paper"])
@pytest.mark.parametrize("strategy", TRAINED_MODULES)
def test_strategy_changes_exactly_its_modules(train_run, pretrained_run, strategy, recipe):
    run, expected = train_run(strategy=strategy, recipe=recipe, epochs=3, select="best"), TRAINED_MODULES[strategy]
    before, after = (load_file(source.folder / "model.safetensors") for source in (pretrained_run, run))
    assert {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])} == expected
    assert {name for name, entry in run.modules.items() if entry.sha256_before != entry.sha256_after} == expected
    assert {name for name, entry in run.modules.items() if entry.trained} == expected


@pytest.mark.parametrize(("strategy", "count"), [("det", 752_271), ("head", 1_739_151)])
def test_trainable_parameters_match_paper(shared, coco_weights, train_run, strategy, count):
    data = shared / "datasets/construction-safety"
    assert (
        train_run(
            data, 1, weights=coco_weights, recipe="paper", strategy=strategy, epochs=1, imgsz=64
        ).parameters.trainable
        == count
    )


def test_baseline_ap_is_recorded_for_coco_class(shared, coco_weights, train_run):
    run = train_run(shared / "datasets/construction-safety", 1, weights=coco_weights, epochs=1)
    assert 0 < run.base.ap_before_tuning["person"] < 100


@pytest.mark.parametrize(
    ("shots", "epochs", "update_count", "peak_factor"), [(1, 10, 10, 0.025), (9, 10, 18, 0.056), (9, 100, 74, 0.51)]
)
def test_paper_schedule_matches_ultralytics_8_1(train_run, shots, epochs, update_count, peak_factor):
    run = train_run(shots=shots, recipe="paper", strategy="det", epochs=epochs, imgsz=64)
    assert run.training.optimizer_steps == update_count
    assert run.training.peak_lr / run.recipe.optimizer.lr == pytest.approx(peak_factor, rel=0.02)


@pytest.fixture(scope="module")
def best_run(train_run):
    return train_run(select="best", epochs=6, precision="fp32")


def test_selected_checkpoint_has_best_validation_fitness(best_run, shapes):
    fitness = best_run.training.validation_fitness
    model = fsod.load(best_run, precision="fp32")
    model.metadata.training_images = []  # otherwise the validation images would be excluded
    metrics = fsod.evaluate(model, shapes, "val")
    assert fitness[best_run.training.selected_step] == max(fitness.values())
    assert 0.1 * metrics.map50 + 0.9 * metrics.map50_95 == pytest.approx(max(fitness.values()))


def test_feature_cache_does_not_change_validation(best_run, train_run, monkeypatch):
    monkeypatch.setattr(model_selection, "FEATURE_CACHE_BYTES", 0)
    assert train_run(select="best", epochs=6, precision="fp32").training == best_run.training


def test_best_restores_earlier_checkpoint(train_run, monkeypatch):
    checksums, make_inference_copy = [], model_selection.make_inference_copy

    def record_checksum(modules, config):
        checksums.append(compute_module_sha256(modules.neck))
        return make_inference_copy(modules, config)

    results = [Metrics(map50_95=value, map50=value, per_class={}) for value in (10, 90, 20)]
    monkeypatch.setattr(model_selection, "compute_map", mock.Mock(side_effect=results))
    monkeypatch.setattr(model_selection, "make_inference_copy", record_checksum)
    run = train_run(select="best", epochs=3)
    assert len(set(checksums)) == 3
    assert run.modules["neck"].sha256_after == checksums[1]
    assert run.training.selected_step == sorted(run.training.validation_fitness)[1]


@pytest.mark.parametrize("recipe", ["lean", "paper"])
def test_weights_depend_only_on_seed_and_support_set(train_run, shapes_copy, recipe, monkeypatch):
    expected = train_run(recipe=recipe, epochs=2).modules
    for index, path in enumerate([*shapes_copy.glob("test/*.jpg"), *shapes_copy.glob("val/*.jpg")]):
        make_noise_image(index).save(path)
    monkeypatch.setattr(augmentation, "IMAGE_CACHE_BYTES", 0)
    assert train_run(shapes_copy, recipe=recipe, epochs=2).modules == expected
    assert train_run(recipe=recipe, epochs=2, seed=1).modules != expected


@pytest.mark.parametrize("strategy", ["head", "full"])
def test_micro_batches_are_deterministic_and_match_full_batch(train_run, strategy):
    options = {"strategy": strategy, "precision": "fp32", "recipe_values": {"steps": 3, "negatives": None}}
    single, parallel, repeated = (train_run(threads=threads, **options) for threads in (1, 2, 2))
    assert parallel.modules == repeated.modules
    assert parallel.training.final_loss == pytest.approx(single.training.final_loss, rel=0.02)


def test_user_options_are_applied(train_run):
    options = {"epochs": 4, "imgsz": 64, "batch": 2, "lr": 0.003, "threads": 1, "precision": "fp32"}
    run = train_run(**options)
    assert options.items() <= run.settings.items()
    assert run.training.steps == 12
    assert 0.002 < run.training.peak_lr <= 0.003
    assert fsod.load(run).preprocess.imgsz == 64


def test_budgeted_run_is_reproducible(train_run):
    try:
        run = train_run(budget_seconds=2.5, select="best")
    except BudgetTooSmallError as error:  # on a very slow machine
        run = train_run(budget_seconds=2 * error.required_budget, select="best")
    assert len(json.loads((run.folder / "run.json").read_text())["training"]["schedule"]) == run.training.steps
    assert "rerun" in get_check_names(fsod.audit(run, rerun=True), "passed")


def test_divergence_fails_without_output(train_run, tmp_path):
    with pytest.raises(RunError, match="lower --lr"):
        train_run(lr=1e12, out=tmp_path / "run")
    assert not any(tmp_path.iterdir())


def test_full_disk_fails_without_output(train_run, tmp_path, monkeypatch):
    monkeypatch.setattr("fsod.pipeline.write_emissions", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(RunError, match="No space left"):
        train_run(epochs=1, out=tmp_path / "run")
    assert not any(tmp_path.iterdir())


def test_all_corrupt_images_are_reported_before_training(train_run, shapes_copy, monkeypatch):
    for path in sorted(shapes_copy.glob("test/*.jpg"))[:2]:
        path.write_bytes(path.read_bytes()[:900])
    monkeypatch.setattr("fsod.pipeline.fit", lambda *_: pytest.fail("training started"))
    with pytest.raises(InputError, match=r"(?s)2 errors.*test-000.*truncated.*test-001"):
        train_run(shapes_copy)


def test_background_images_are_trained_on(train_run, shapes_copy):
    for path in sorted(shapes_copy.glob("train/*.txt"))[4:]:
        path.write_text("")
    assert len(train_run(shapes_copy, "all", epochs=1, batch=1).task.support) == 30


def test_high_bit_depth_range_is_stored_with_model(shapes_copy, train_run, trained_run, tmp_path):
    for path in list(shapes_copy.glob("*/*.jpg")):
        cv2.imwrite(path.with_suffix(".png"), cv2.imread(path).astype(np.uint16) + 7400)
        path.unlink()
    run = train_run(shapes_copy, 5, epochs=10)
    assert run.metrics.map50_95 > trained_run.metrics.map50_95 - 10
    preprocess = fsod.load(shutil.copy(run.folder / "model.safetensors", tmp_path)).preprocess
    assert preprocess.pixel_range == pytest.approx((7400, 7655), abs=12)
    assert read_image(np.full((8, 8), 7450, np.uint16), preprocess)[0].mean() == pytest.approx(50, abs=12)


def test_line_scan_image_converges(train_run, shapes, tmp_path):
    for split in ("train", "test"):
        paths = sorted((shapes / split).glob("*.jpg"))[:10]
        rows = [
            f"{label} {(index + x) / 400} {y} {width / 400} {height}"
            for index, path in enumerate(paths)
            for label, x, y, width, height in np.loadtxt(path.with_suffix(".txt"))
        ]
        write_tree(tmp_path, {f"{split}/a.txt": "\n".join(rows)})
        pixels = np.zeros((128, 400 * 128, 3), np.uint8)
        pixels[:, :1280] = np.hstack([Image.open(path) for path in paths])
        Image.fromarray(pixels).save(tmp_path / split / "a.png")
    shutil.copy(shapes / "classes.txt", tmp_path)
    assert train_run(tmp_path, None, imgsz=384, recipe_values={"steps": 40, "crop_size": 128}).metrics.map50 > 60


def test_cross_validation_evaluates_each_labelled_image_once(cross_validated_run, frames):
    task, labelled_names = cross_validated_run.task, sorted(f"{path.stem}.jpg" for path in frames.glob("train-*.txt"))
    assert sorted(entry.path for entry in task.support) == labelled_names
    assert sorted(name for fold in task.folds for name in fold) == labelled_names
    assert cross_validated_run.metrics.images == 12


def test_cross_validation_records_thresholds_and_cost(cross_validated_run):
    assert list(cross_validated_run.thresholds) == cross_validated_run.task.classes
    assert cross_validated_run.phases["folds"].wh > 0


def test_disabling_folds_gives_same_model_without_metrics(cross_validated_run, train_run, frames):
    run = train_run(frames, None, epochs=12, folds=0)
    assert run.modules == cross_validated_run.modules
    assert run.metrics is run.ef is None
    with pytest.raises(InputError, match="no metrics"):
        fsod.report(run)


def test_merged_dataset_does_not_penalize_unannotated_classes(train_run, shapes, frames, tmp_path):
    second_dataset = generate_shapes_dataset(tmp_path / "second", BASE_CLASSES[:1], {"train": 6}, 5)
    run = train_run([frames, second_dataset], None, epochs=12, folds=0)
    assert run.task.classes == [*fsod.read_dataset(frames).classes, BASE_CLASSES[0]]
    assert fsod.evaluate(run, shapes).map50 > 50
