import ast
import json
import os
import shutil
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
import yaml
from helpers import ROOT, require_package, run_python
from PIL import Image
from torchvision.ops import batched_nms, box_convert

import fsod
from benchmarks.jobs import AVX2_ENVIRONMENT
from benchmarks.ultralytics_baseline import import_offline_yolo
from fsod import InputError
from fsod.commands import export as export_command
from fsod.exporters import quantization
from fsod.utils.optional_imports import import_optional

pytestmark = require_package("openvino")


@pytest.fixture(scope="module")
def exports(trained_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    return {
        "onnx": fsod.export(trained_run, "onnx", directory / "model.onnx"),
        "openvino": fsod.export(trained_run, "openvino", directory / "float_openvino_model"),
        "int8": fsod.export(trained_run, "openvino", directory / "int8_openvino_model", int8=True),
    }


@pytest.fixture(scope="module")
def original(trained_run):
    return fsod.load(trained_run, precision="fp32")


@pytest.fixture
def pixels(image_path):
    return np.array(Image.open(image_path).resize((96, 96)))


def to_blob(pixels):
    return pixels.transpose(2, 0, 1)[None].astype(np.float32) / 255


def run_onnx(path, pixels):
    return import_optional("onnxruntime").InferenceSession(path).run(None, {"images": to_blob(pixels)})[0]


def assert_same_detections(actual, expected):
    assert any(map(len, expected))
    for actual_result, expected_result in zip(actual, expected, strict=True):
        assert actual_result.names == expected_result.names
        np.testing.assert_allclose(actual_result.boxes_xyxy, expected_result.boxes_xyxy, atol=0.05)


@pytest.mark.parametrize("kind", ["onnx", "openvino"])
def test_export_gives_same_detections(original, shapes, exports, kind):
    exported = fsod.load(exports[kind], precision="fp32")
    assert exported.thresholds == original.thresholds
    assert_same_detections(exported.predict(shapes / "test"), original.predict(shapes / "test"))


@pytest.mark.parametrize("kind", ["onnx", "openvino"])
def test_export_has_same_map(trained_run, shapes, exports, kind):
    expected = pytest.approx(trained_run.metrics.map50_95, abs=0.1)
    assert exports[kind].proof.exported.map50_95 == expected
    assert fsod.evaluate(exports[kind], shapes).map50_95 == expected


def test_openvino_backend_accepts_any_input_shape(original, image_path, exports):
    exported = fsod.load(exports["openvino"], precision="fp32")
    assert exported.get_backend().input_wh is fsod.load(exports["int8"]).get_backend().input_wh is None
    for size_wh in ((128, 128), (128, 70), (70, 128), (128, 128)):
        image = Image.open(image_path).resize(size_wh)
        assert_same_detections(exported.predict(image, 0.02), original.predict(image, 0.02))


def test_first_concurrent_numpy_conversions_do_not_deadlock(exports):
    code = """
import faulthandler, sys, threading, fsod
fsod.load(sys.argv[1])
faulthandler.dump_traceback_later(30, exit=True)
sys.setswitchinterval(1e-6)
barrier = threading.Barrier(4)
def convert_type():
    barrier.wait()
    sys.modules["openvino"].Type.u8.to_dtype()
for _ in range(4):
    threading.Thread(target=convert_type).start()
"""
    process = run_python(code, exports["openvino"])
    assert (process.returncode, process.stderr) == (0, "")


def test_int8_export_is_small_and_accurate(exports):
    benchmark = exports["int8"].proof
    assert benchmark.exported.precision == "int8"
    assert benchmark.exported.megabytes < 0.4 * benchmark.original.megabytes
    assert benchmark.exported.map50_95 > benchmark.original.map50_95 - 5 > 20


def test_openvino_directory_lists_classes(exports, trained_run):
    metadata = yaml.safe_load((exports["int8"] / "metadata.yaml").read_text())
    assert (exports["int8"] / "labels.txt").read_text().split() == trained_run.task.classes
    assert json.loads(metadata["thresholds"]) == trained_run.thresholds


@pytest.fixture(scope="module")
def int8_fallback(trained_run, tmp_path_factory):
    """An export whose first int8 candidate loses 10 mAP, and the samples used for calibration and for selection."""
    collect_tiles = quantization.collect_calibration_tiles
    with (
        mock.patch.object(export_command, "_measure_map", side_effect=[50, 40, 49.9]) as measure_map,
        mock.patch.object(export_command, "_benchmark_export"),
        mock.patch.object(
            quantization,
            "collect_calibration_tiles",
            side_effect=lambda samples, *rest: collect_tiles(samples[:2], *rest),
        ) as collect,
    ):
        result = fsod.export(trained_run, "onnx", tmp_path_factory.mktemp("int8") / "model.onnx", int8=True)
    return result, collect.call_args.args[0], [sample for call in measure_map.call_args_list for sample in call.args[1]]


def test_int8_quantization_never_uses_query_images(int8_fallback, trained_run):
    for samples in int8_fallback[1:]:
        assert samples
        assert {sample.sha256 for sample in samples}.isdisjoint(entry.sha256 for entry in trained_run.task.query)


def test_int8_keeps_more_float_layers_after_accuracy_loss(int8_fallback):
    result = int8_fallback[0]
    nodes = import_optional("onnx").load(result).graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    float_convolutions = [node.name for node in nodes if node.op_type == "Conv" and node.input[1] not in dequantized]
    assert result.float_layers == list(quantization.FLOAT_LAYER_CANDIDATES)[1]
    assert any("/backbone/p1/" in name for name in float_convolutions)
    assert not any("/neck/" in name for name in float_convolutions)


def test_onnx_output_has_standard_layout(original, exports, pixels):
    output = run_onnx(exports["onnx"], pixels)
    assert output.shape == (1, 4 + 3, 189)
    rows = torch.tensor(output[0].T[output[0, 4:].max(0) > 0.25])
    boxes, (scores, labels) = box_convert(rows[:, :4], "cxcywh", "xyxy"), rows[:, 4:].max(1)
    keep_indices, (expected,) = batched_nms(boxes, scores, labels, 0.7), original.predict(pixels, 0.25)
    assert labels[keep_indices].tolist() == expected.labels.tolist() != []
    np.testing.assert_allclose(boxes[keep_indices].clamp(0, 96), expected.boxes_xyxy, atol=0.01)
    np.testing.assert_allclose(scores[keep_indices], expected.scores, atol=1e-3)


def test_onnx_metadata_has_standard_keys(exports, trained_run):
    metadata = {entry.key: entry.value for entry in import_optional("onnx").load(exports["onnx"]).metadata_props}
    assert ast.literal_eval(metadata["names"]) == dict(enumerate(trained_run.task.classes))
    assert metadata["imgsz"] == "[96, 96]"


def test_onnx_file_contains_no_source_paths(exports):
    assert os.fsencode(ROOT) not in exports["onnx"].read_bytes()


def test_opencv_matches_onnx_runtime(exports, pixels):
    network = cv2.dnn.readNetFromONNX(str(exports["onnx"]))
    network.setInput(to_blob(pixels))
    np.testing.assert_allclose(network.forward(), run_onnx(exports["onnx"], pixels), atol=0.01)


def test_openvino_matches_onnx_runtime(exports, pixels):
    model = (
        import_optional("openvino")
        .Core()
        .compile_model(str(exports["openvino"] / "model.xml"), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    )
    np.testing.assert_allclose(model(to_blob(pixels))[0], run_onnx(exports["onnx"], pixels), atol=0.01)


@require_package("ultralytics")
@pytest.mark.parametrize(("kind", "tolerance_px"), [("onnx", 0.05), ("openvino", 2), ("int8", 4)])  # it may use bf16
def test_ultralytics_runs_graph_exports(original, exports, pixels, kind, tolerance_px):
    (expected,) = original.predict(pixels)
    with import_offline_yolo() as (yolo, _):
        (result,) = yolo(str(exports[kind])).predict(Image.fromarray(pixels), verbose=False, device="cpu")
    assert result.names == dict(enumerate(original.classes))
    assert np.abs(result.boxes.xyxy.numpy() - expected.boxes_xyxy[0]).max(1).min() < tolerance_px


@require_package("ultralytics")
def test_ultralytics_checkpoint_gives_same_detections(trained_run, original, image_path, tmp_path):
    image = Image.open(image_path).crop((0, 0, 128, 100))
    path = fsod.export(trained_run, "ultralytics", tmp_path / "model.pt")
    (expected,) = original.predict(image, 0.25)
    with import_offline_yolo() as (yolo, _):
        (result,) = yolo(path).predict(image, verbose=False)
    assert [result.names[int(label)] for label in result.boxes.cls] == expected.names
    np.testing.assert_allclose(result.boxes.xyxy, expected.boxes_xyxy, atol=0.05)
    assert_same_detections(fsod.load(path, precision="fp32").predict(image, 0.25), [expected])


def test_input_size_may_be_rectangular(trained_run, original, image_path, tmp_path):
    image = Image.open(image_path).crop((0, 0, 126, 84))
    exported = fsod.load(fsod.export(trained_run, "onnx", tmp_path / "model.onnx", input_size=(96, 64)))
    assert exported.get_backend().input_wh == (96, 64)
    assert_same_detections(exported.predict(image, 0.05), original.predict(image, 0.05))


def test_min_threshold_raises_scores_in_graph_and_keeps_detections(
    run_cli, trained_run, original, exports, shapes, pixels, tmp_path
):
    path = tmp_path / "model.onnx"
    assert run_cli("export", trained_run, "--format", "onnx", "--min-threshold", 0.8, "--out", path).status == 0
    exported = fsod.load(path)
    assert min(exported.thresholds.values()) == pytest.approx(0.8)
    assert run_onnx(path, pixels)[0, 4:].max() > run_onnx(exports["onnx"], pixels)[0, 4:].max()
    assert_same_detections(exported.predict(shapes / "test"), original.predict(shapes / "test"))


@pytest.mark.parametrize("environment", [{}, AVX2_ENVIRONMENT], ids=["native", "avx2"])
def test_exports_run_without_pytorch(exports, shapes, tmp_path, environment):
    code = """
import sys, fsod
for index, model in enumerate(sys.argv[2:]):
    assert fsod.predict(model, sys.argv[1] + "/test", str(index)).images == 10
    assert fsod.evaluate(model, sys.argv[1]).map50 > 50
assert "torch" not in sys.modules
"""
    process = run_python(code, shapes, *exports.values(), cwd=tmp_path, env=os.environ | environment)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("kind", "file_name"), [("onnx", ""), ("openvino", "model.xml"), ("openvino", "metadata.yaml")]
)
def test_corrupt_export_is_rejected(exports, tmp_path, kind, file_name):
    path = tmp_path / exports[kind].name
    (shutil.copytree if file_name else shutil.copy)(exports[kind], path)
    (path / file_name).write_text("[{")
    with pytest.raises(InputError, match="is corrupt"):
        fsod.load(path)


def test_missing_extra_is_named(trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr("fsod.utils.optional_imports.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"ultralytics is not installed.*\[bench\]"):
        fsod.export(trained_run, "ultralytics", tmp_path / "model.pt")


@pytest.fixture
def edit_export(exports, tmp_path):
    def load_edited(**entries):
        path = shutil.copytree(exports["openvino"], tmp_path / "edited_openvino_model") / "metadata.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | entries))
        path.with_name("._model.xml").write_bytes(b"\0\5\x16\7")  # macOS adds these files to a copy
        return fsod.load(path.parent)

    return load_edited


@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_edited_threshold_applies(edit_export, original, encode):
    assert edit_export(thresholds=encode({"cross": 0.9})).thresholds == original.thresholds | {"cross": 0.9}


@pytest.mark.parametrize("names", [["a", "b", "c"], ["cross", "star", "triangle"]], ids=["renamed", "swapped"])
def test_edited_names_keep_their_thresholds(edit_export, original, names):
    thresholds = edit_export(names=dict(enumerate(names))).thresholds
    assert thresholds == dict(zip(names, original.thresholds.values(), strict=True))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"thresholds": {"moon": 0.5}}, "'moon', which is not among"),
        ({"thresholds": {"star": 50}}, "invalid value 50 for thresholds"),
        ({"names": ["a", "a", "b"]}, "one unique name"),
        ({"names": ["a"]}, "for its `names`"),
        ({"imgsz": [64, 64]}, "--input-size"),
    ],
)
def test_invalid_metadata_edit_is_rejected(edit_export, entries, message):
    with pytest.raises(InputError, match=message):
        edit_export(**entries)


def test_export_command_prints_json(run_cli, trained_run, tmp_path):
    result = run_cli("export", trained_run, "--format", "onnx", "--out", tmp_path / "a.onnx", "--json")
    assert json.loads(result.stdout)["proof"]["original"]["map50_95"] == pytest.approx(trained_run.metrics.map50_95)
