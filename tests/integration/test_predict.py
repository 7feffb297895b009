import json
import os
import pickle
import signal
import subprocess
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from helpers import FSOD_COMMAND, make_noise_image, require_package, run_python, wait_until, write_tree, write_video
from PIL import ExifTags, Image
from torchvision.ops import box_convert, box_iou

import fsod
from fsod import InputError
from fsod.errors import Terminated
from fsod.media.video import VideoReader


@pytest.fixture(scope="module")
def model(trained_run):
    return fsod.load(trained_run, precision="fp32")


@pytest.fixture
def detections(model, image_path):
    (result,) = model.predict(image_path)
    assert len(result)
    return result


@pytest.fixture
def image_paths(shapes):
    return sorted((shapes / "test").glob("*.jpg"))


def read_json_lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda path: str(path.parent / "*-000.jpg"), id="glob"),
        pytest.param(lambda path: path.read_bytes(), id="bytes"),
        pytest.param(Image.open, id="PIL image"),
        pytest.param(lambda path: np.asarray(Image.open(path)), id="array"),
        pytest.param(lambda path: np.asarray(Image.open(path))[None], id="batch"),
        pytest.param(lambda path: np.asarray(Image.open(path), np.float32) / 255, id="float array"),
        pytest.param(lambda path: torch.tensor(np.asarray(Image.open(path))).permute(2, 0, 1), id="tensor"),
        pytest.param(
            lambda path: torch.tensor(np.asarray(Image.open(path))).permute(2, 0, 1)[None] / 255,
            id="float tensor batch",
        ),
        pytest.param(lambda path: iter([path]), id="iterator"),
    ],
)
def test_input_types_give_same_boxes(model, detections, image_path, convert):
    (actual,) = model.predict(convert(image_path))
    np.testing.assert_allclose(actual.boxes_xyxy, detections.boxes_xyxy, atol=0.01)


def test_boxes_are_in_oriented_original_pixels(model, image_path, tmp_path):
    image, exif = Image.new("RGB", (1024, 800), (40, 40, 40)), Image.Exif()
    image.paste(Image.open(image_path).resize((800, 800)), (224, 0))
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.jpg", exif=exif)
    (result,) = model.predict(tmp_path / "rotated.jpg")
    expected_cxcywh = torch.tensor(np.loadtxt(image_path.with_suffix(".txt"))[:, 1:] * 800 + (224, 0, 0, 0))
    assert result.size_wh == (1024, 800)
    assert box_iou(box_convert(expected_cxcywh, "cxcywh", "xyxy"), torch.tensor(result.boxes_xyxy[:1])).max() > 0.6


def test_default_confidence_is_per_class_threshold(model, trained_run, shapes):
    assert model.thresholds == trained_run.thresholds
    for actual, unfiltered in zip(model.predict(shapes / "test"), model.predict(shapes / "test", 0.01), strict=True):
        assert actual.names == [row.name for row in unfiltered if row.score > model.thresholds[row.name]]


def test_new_model_has_no_logit_offset(model):
    assert model.metadata.logit_offset == 0


@pytest.mark.parametrize(("strategy", "shared_module_count"), [("det", 2), ("head", 1), ("full", 0)])
def test_keep_coco_concatenates_both_models(train_run, pretrained_run, image_path, strategy, shared_module_count):
    model = fsod.load(train_run(strategy=strategy, epochs=3, recipe_values={"level_count": 3}))
    (combined,) = model.predict(image_path, 0.02, keep_coco=True)
    (novel,), (base,) = (source.predict(image_path, 0.02) for source in (model, fsod.load(pretrained_run)))
    assert len(base)
    assert combined.names == novel.names + base.names
    np.testing.assert_array_equal(combined.boxes_xyxy, np.concatenate([novel.boxes_xyxy, base.boxes_xyxy]))
    assert len(model.get_backend(keep_coco=True).prefix) == shared_module_count


def test_model_survives_pickling(model, detections, image_path):
    assert list(pickle.loads(pickle.dumps(model)).predict(image_path)[0]) == list(detections)


def test_filter_selects_class_and_min_score(detections):
    assert set(detections.filter(detections[0].name).names) == {detections[0].name}
    assert len(detections.filter(min_score=detections[0].score)) == 1


def test_draw_changes_pixels(detections, image_path):
    assert not np.array_equal(detections.draw(), Image.open(image_path))


def test_reprs_are_short(trained_run, model, detections):
    assert max(len(repr(value)) for value in (trained_run, model, detections)) < 200


def test_yolo_labels_match_json_output(model, image_path, tmp_path):
    fsod.predict(model, image_path, tmp_path / "out", format="yolo")
    (entry,) = json.loads((tmp_path / "out/predictions.json").read_text())
    boxes_cxcywh = torch.tensor(np.loadtxt(tmp_path / "out/labels/test-000.txt", ndmin=2)[:, 1:] * 128)
    np.testing.assert_allclose(
        box_convert(boxes_cxcywh, "cxcywh", "xyxy"), [row["box_xyxy"] for row in entry["detections"]], atol=0.01
    )


def test_unreadable_files_are_reported_without_stopping(run_cli, trained_run, tmp_path):
    valid_names = ("a/x.jpg", "b/x.jpg", "b/x.png", "b.avif", "x" * 251 + ".jpg", "x" * 251 + ".png")
    write_tree(tmp_path / "in", dict.fromkeys(valid_names) | {"c.HEIC": b"\0\0\0\x18ftypheic", "a/corrupt.jpg": "text"})
    make_noise_image(0, (70_000, 200)).save(tmp_path / "in/line-scan.png", compress_level=0)
    result = run_cli("predict", trained_run, tmp_path / "in", "--format", "yolo", "--out", tmp_path / "out")
    assert result.status == 2
    assert "c.HEIC: HEIC images are not supported" in result.stderr
    assert "corrupt.jpg: cannot read" in result.stderr
    assert len(json.loads((tmp_path / "out/predictions.json").read_text())) == 7
    assert len(list(tmp_path.glob("out/**/*.jpg"))) == len(list(tmp_path.glob("out/labels/**/*.txt"))) == 7


def test_existing_output_is_not_overwritten(model, image_path, tmp_path):
    write_tree(tmp_path, {"out/notes.txt": ""})
    with pytest.raises(InputError, match="already exists"):
        fsod.predict(model, image_path, tmp_path / "out")


def test_previews_are_rejected_as_training_data(trained_run, shapes, tmp_path):
    fsod.predict(trained_run, shapes / "test", tmp_path / "out", format="yolo", keep_coco=True, weights=trained_run)
    assert (tmp_path / "out/classes.txt").read_text().split() == trained_run.task.classes
    with pytest.raises(InputError, match="boxes drawn on them"):
        fsod.read_dataset(tmp_path / "out")
    (tmp_path / "out/predictions.json").unlink()
    assert "a preview from `fsod predict`" in fsod.inspect(tmp_path / "out").problems[0]


def test_video_gives_same_detections_as_its_frames(model, image_paths, tmp_path):
    fsod.predict(model, write_video(tmp_path / "line.avi", image_paths, "ffv1", pix_fmt="bgr0"), tmp_path / "out")
    frames = read_json_lines(tmp_path / "out/line.jsonl")
    assert {frame["frame"]: frame["seconds"] for frame in frames} == pytest.approx(
        {index: index / 10 for index in range(10)}
    )
    assert [[row["class"] for row in frame["detections"]] for frame in frames] == [
        result.names for result in model.predict(image_paths)
    ]
    assert len(list(VideoReader(str(tmp_path / "out/line.mp4")))) == 10


def test_truncated_video_keeps_decoded_frames(model, image_paths, tmp_path):
    video = write_video(tmp_path / "line.avi", image_paths * 3, "mjpeg", pix_fmt="yuvj420p")
    os.truncate(video, video.stat().st_size // 2)
    summary = fsod.predict(model, video, tmp_path / "out")
    assert 5 < summary.images == len(read_json_lines(tmp_path / "out/line.jsonl")) < 25
    assert f"decoded {summary.images} of 30 frames" in summary.unreadable[0]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_interrupting_live_source_keeps_results(trained_run, image_path, tmp_path, signal_number):
    os.mkfifo(pipe_path := tmp_path / "camera")
    command = [*FSOD_COMMAND, "predict", trained_run, pipe_path, "--out", tmp_path / "out"]
    results_path = tmp_path / "out/live-1.jsonl"
    restore_handler = partial(signal.signal, signal_number, signal.SIG_DFL)
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore_handler) as process,
        pipe_path.open("wb", 0) as pipe,
    ):
        wait_until(
            lambda: (
                pipe.write(image_path.read_bytes() * 20)
                and results_path.exists()
                and results_path.read_text().count("\n") > 3
            )
        )
        process.send_signal(signal_number)
        assert "J per image" in process.communicate(timeout=60)[0]
    assert process.returncode == 128 + signal_number
    frames = read_json_lines(results_path)
    assert len(list(VideoReader(str(results_path.with_suffix(".mp4"))))) >= len(frames) - 1
    assert frames[-1]["frame"] == len(frames) - 1 + frames[-1]["dropped"]


def test_memory_does_not_grow_with_video_length(model, image_paths, tmp_path):
    peak_bytes = []
    for repeat_count in (1, 6, 30):  # the first is a warm-up
        video = write_video(tmp_path / f"{repeat_count}.avi", image_paths * repeat_count, "mjpeg", pix_fmt="yuvj420p")
        tracemalloc.start()
        fsod.predict(model, video, tmp_path / str(repeat_count), pictures=False)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 1.3 * peak_bytes[1]


def test_model_is_callable(model, detections, image_path):
    assert list(model(image_path)[0]) == list(detections)


def test_options_filter_detections(model, image_path):
    (everything,) = model(image_path, 0.001)
    name = everything[-1].name
    assert list(model(image_path, 0.001, max_det=2)[0]) == list(everything[:2])
    assert list(model(image_path, 0.001, classes=[name])[0]) == list(everything.filter(name))
    assert list(model(image_path, dict.fromkeys(model.classes, 1) | {name: 0.001})[0]) == list(everything.filter(name))
    assert len(model(image_path, 0.001, iou=0.1)[0]) < len(everything) < len(model(image_path, 0.001, iou=0.95)[0])
    assert not len(model(image_path, classes=[])[0])


def test_command_line_passes_filter_options(run_cli, model, trained_run, image_path, tmp_path):
    name = model(image_path)[0][0].name
    flags = ["--conf", f"{name}=0.001", "--classes", name, "--iou", 1, "--max-det", 3, "--json"]
    assert json.loads(run_cli("predict", trained_run, image_path, *flags, "--out", tmp_path).stdout)["detections"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confidence": 0.9}, "unknown option `confidence`"),
        ({"device": "cuda"}, "`device` has no effect"),
        ({"conf": {"moon": 0.5}}, "unknown class 'moon'"),
        ({"classes": [7]}, "unknown class 7"),
        ({"max_det": 0}, "invalid value 0 for max_det"),
    ],
)
def test_invalid_option_is_named(model, image_path, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fsod.predict(model, image_path, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@require_package("supervision")
def test_conversion_to_supervision(detections):
    converted = detections.to_supervision()
    np.testing.assert_allclose(converted.xyxy, detections.boxes_xyxy, atol=1e-4)
    assert converted.data["class_name"].tolist() == detections.names
    assert converted.class_id.tolist() == detections.labels.tolist()
    assert converted[:0].is_empty()
    assert detections[:0].to_supervision().is_empty()


def test_video_detections_draw_their_frame(model, image_paths, tmp_path):
    video = write_video(tmp_path / "line.mp4", image_paths * 2)
    expected = [np.asarray(detections.draw()) for detections in model.stream(video)]
    results = pickle.loads(pickle.dumps(model.predict(video)))
    for index in (13, 14, 2, 19):
        np.testing.assert_array_equal(results[index].draw(), expected[index])


def test_live_detections_draw_their_frame(model, detections, image_path):
    (result,) = model.stream(fsod.live([np.asarray(Image.open(image_path))]))
    np.testing.assert_array_equal(result.draw(), detections.draw())


def test_yolo_labels_are_written_for_video_frames(model, image_paths, tmp_path):
    summary = fsod.predict(model, write_video(tmp_path / "line.mp4", image_paths), tmp_path / "out", format="yolo")
    texts = [path.read_text() for path in tmp_path.glob("out/labels/line/*.txt")]
    assert len(texts) == 10
    assert "".join(texts).count("\n") == summary.detections


def test_unreadable_video_leaves_no_output(model, tmp_path):
    with pytest.raises(InputError, match="cannot open"):
        fsod.predict(model, write_tree(tmp_path / "in", {"a.mp4": "text"}), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_lost_camera_keeps_results_and_hides_credentials(run_cli, trained_run, camera_url, tmp_path):
    url = camera_url.replace("//", "//admin:secret@") + "/reset/user=admin&password=secret"
    result = run_cli("predict", trained_run, url, f"{camera_url}/clip.mkv", "--out", tmp_path)
    assert result.status == 1
    assert "J per image" in result.stdout
    assert "the source" in result.stderr.splitlines()[-1]
    assert len(read_json_lines(tmp_path / "live-1.jsonl")) == 30
    assert "secret" not in result.stdout + result.stderr + (tmp_path / "live-2.jsonl").read_text()


def test_two_cameras_are_rejected(model, camera_url, tmp_path):
    with pytest.raises(InputError, match="one live source"):
        fsod.predict(model, [f"{camera_url}/close", f"{camera_url}/reset"], tmp_path / "out")


@pytest.mark.parametrize("interruption", [KeyboardInterrupt(), Terminated(signal.SIGTERM)])
def test_interrupting_images_keeps_results(trained_run, image_paths, tmp_path, monkeypatch, interruption):
    model = fsod.load(trained_run)
    predict_image = model.predict_image

    def predict_until_interrupted(path, detection_filter):
        if path == str(image_paths[7]):
            raise interruption
        return predict_image(path, detection_filter)

    monkeypatch.setattr(model, "predict_image", predict_until_interrupted)
    summary = fsod.predict(model, image_paths, tmp_path / "out")
    assert summary.interrupted
    assert summary.images == len(json.loads((tmp_path / "out/predictions.json").read_text())) == 7


def test_write_error_is_reported_and_preview_stays_playable(trained_run, image_paths, tmp_path):
    video = write_video(tmp_path / "line.mp4", image_paths * 9)
    code = "import resource, fsod.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000)); fsod.cli.main()"
    process = run_python(code, "predict", trained_run.folder, video, "--conf", 1, "--out", tmp_path / "out")
    assert process.returncode == 1
    assert "File too large" in process.stderr.splitlines()[-1]
    assert next(iter(VideoReader(str(tmp_path / "out/line.mp4")))).index == 0
