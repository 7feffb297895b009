import json
import shutil

import pytest
from PIL import Image, ImageOps

import fsod


def test_coco_checkpoint_has_reference_map(shared, coco_weights):
    metrics = fsod.evaluate(coco_weights, shared / "datasets/coco-val64", "val")
    assert metrics.map50_95 == pytest.approx(41.9, abs=0.3)
    assert metrics.map50 == pytest.approx(56.8, abs=0.3)


def test_evaluation_reproduces_run_metrics(run_cli, trained_run, shapes):
    assert json.loads(run_cli("eval", trained_run, shapes, "--json").stdout) == trained_run.metrics.model_dump(
        mode="json"
    )


def test_loaded_model_can_be_evaluated(trained_run, shapes):
    assert fsod.evaluate(fsod.load(trained_run, precision="fp32"), shapes) == trained_run.metrics


def test_training_image_is_excluded(trained_run, shapes_copy):
    for suffix in (".jpg", ".txt"):
        shutil.copy(
            (shapes_copy / trained_run.task.support[0].path).with_suffix(suffix), shapes_copy / f"test/z{suffix}"
        )
    assert fsod.evaluate(trained_run, shapes_copy, "test") == trained_run.metrics


def test_dataset_without_model_classes_is_rejected(trained_run, shapes_copy):
    (shapes_copy / "classes.txt").write_text("x\ny\nz")
    with pytest.raises(fsod.InputError, match="include none of the dataset's"):
        fsod.evaluate(trained_run, shapes_copy)


def test_metrics_are_also_reported_without_shared_scenes(shapes_copy, train_run, trained_run, run_cli):
    for index, entry in enumerate(trained_run.task.support[:3]):
        image = Image.open(shapes_copy / entry.path)
        image.paste("gray", (60, 60, 68, 68))
        ImageOps.expand(image.crop((2, 0, 128, 128)), (0, 0, 2, 0)).save(shapes_copy / f"test/z{index}.jpg")
        shutil.copy((shapes_copy / entry.path).with_suffix(".txt"), shapes_copy / f"test/z{index}.txt")
    run = train_run(shapes_copy, 5, epochs=10)
    assert len(run.task.query) == 13
    assert len(run.task.shared_scenes) == 3
    assert run.metrics.without_shared_scenes.map50_95 == pytest.approx(trained_run.metrics.map50_95)
    assert "on 10 images from scenes with no training image" in run_cli("eval", run, shapes_copy).stdout


def test_training_images_of_parent_models_are_excluded(shapes_copy, train_run, trained_run, tmp_path):
    child = train_run(shots=1, weights=trained_run, epochs=1, seed=5)
    checkpoint = shutil.copy(child.folder / "model.safetensors", tmp_path)
    for entry in [entry for entry in trained_run.task.support if entry not in child.task.support][:4]:
        for suffix in (".jpg", ".txt"):
            shutil.move((shapes_copy / entry.path).with_suffix(suffix), shapes_copy / "test")
    grandchild = train_run(shapes_copy, 1, weights=checkpoint, epochs=1)
    assert len(grandchild.task.query) == fsod.evaluate(checkpoint, shapes_copy).images == 10
    assert len(grandchild.task.exclusions) == 4
    assert fsod.audit(grandchild).passed


def test_dataset_without_splits_is_evaluated_entirely(trained_run, shapes, tmp_path):
    data = shutil.copytree(shapes / "test", tmp_path / "next")
    shutil.copy(shapes / "classes.txt", data)
    checkpoint = shutil.copy(trained_run.folder / "model.safetensors", tmp_path)
    assert [fsod.evaluate(model, data).images for model in (trained_run, checkpoint)] == [10, 10]


def test_threshold_images_do_not_count_for_f1(trained_run, shapes, tmp_path):
    data = shutil.copytree(shapes / "val", shutil.copytree(shapes / "test", tmp_path / "next"), dirs_exist_ok=True)
    shutil.copy(shapes / "classes.txt", data)
    metrics = fsod.evaluate(trained_run, data)
    assert metrics.images == 18
    assert metrics.f1 == trained_run.metrics.f1
