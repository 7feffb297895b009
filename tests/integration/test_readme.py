"""The commands and programs in the documentation, on real images."""

import os
import re
import shlex
import shutil

import pytest
import torch
from helpers import ROOT, require_package, run_python, write_tree

import fsod
from benchmarks.jobs import AVX2_ENVIRONMENT


def read_python_blocks(page):
    return "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


@pytest.fixture
def working_directory(shared, tmp_path):
    source = shared / "datasets/chess-pieces"
    for split, count in (("train", None), ("test", 6)):
        for image in sorted((source / split / "images").iterdir())[:count]:
            labels = source / split / "labels" / f"{image.stem}.txt"
            write_tree(tmp_path / "chess" / split, {image.name: image.read_bytes(), labels.name: labels.read_bytes()})
    shutil.copytree(tmp_path / "chess/test", tmp_path / "photos")
    shutil.copytree(tmp_path / "chess/train", tmp_path / "frames")
    for path in [*sorted(tmp_path.glob("frames/*.txt"))[3:], *sorted(tmp_path.glob("frames/*.jpg"))[20:]]:
        path.unlink()
    return write_tree(
        tmp_path,
        dict.fromkeys(("chess/classes.txt", "frames/classes.txt"), "\n".join(fsod.read_dataset(source).classes)),
    )


@require_package("openvino")
@pytest.mark.parametrize("environment", [{}, AVX2_ENVIRONMENT], ids=["native", "avx2"])
def test_readme_and_tutorial_run_at_full_resolution(working_directory, coco_weights, environment):
    """Only the schedule is shortened, because the image size and the CPU select the kernels."""
    if environment and torch.backends.cpu.get_cpu_capability() == "AVX2":
        pytest.skip("the native kernels of this CPU are already AVX2")
    pages = "".join((ROOT / page).read_text() for page in ("README.md", "docs/tutorial.md"))
    lines = re.findall(r"^\$ fsod (.*)$", pages, re.MULTILINE)
    commands = [shlex.split(line, comments=True) + ["--epochs", "1"] * line.startswith("train") for line in lines]
    code = f"""
import functools, sys, fsod.cli
for sys.argv[1:] in {commands}:
    try:
        fsod.cli.main()
    except SystemExit as error:
        assert not error.code, sys.argv
fsod.train = functools.partial(fsod.train, epochs=1)
{read_python_blocks("README.md")}"""
    process = run_python(
        code, cwd=working_directory, env=os.environ | environment | {"FSOD_WEIGHTS": str(coco_weights)}
    )
    assert process.returncode == 0, process.stderr
    assert (working_directory / "line_openvino_model/model.xml").exists()
    assert min(fsod.read_record(run).recipe.preprocess.imgsz for run in (working_directory / "runs").iterdir()) >= 256


def test_custom_training_loop_example_detects_its_object(coco_weights, tmp_path):
    (tmp_path / "yolov8n.pt").symlink_to(coco_weights)
    code = (
        read_python_blocks("docs/yolov8_lite.md")
        + "assert (result['boxes'][0] - targets.boxes_xyxy[0]).abs().max() < 8"
    )
    process = run_python(code, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
