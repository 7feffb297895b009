import io
import logging
import os
import shutil
import socket
import struct
import subprocess
import tarfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from helpers import (
    FSOD_COMMAND,
    MALICIOUS_NAMES,
    ROOT,
    STUDY_FLAGS,
    STUDY_GRID,
    make_moving_frames,
    make_noise_image,
    read_tree,
    skip_or_fail,
    wait_until,
    write_video,
)
from PIL import Image

import fsod
from energy import probes
from fsod.cli import main
from fsod.data.synthetic import BASE_CLASSES, NOVEL_CLASSES, generate_shapes_dataset
from fsod.structures.boxes import Box
from fsod.structures.dataset import Sample
from fsod.utils.locks import lock_path
from tools.simulated_rapl import LAPTOP, PowercapTree

SHARED_DIRECTORY = ROOT.parent / "shared"


def pytest_configure():
    """Pin each xdist worker to separate CPUs, because PyTorch's threads spin while they wait."""
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        cpus, worker_count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cpus[int(worker.removeprefix("gw")) :: worker_count] or cpus)


def pytest_collection_modifyitems(items):
    """Run the slow modules first. One worker runs the README's examples while the other trains `pretrained_run`."""
    items.sort(key=lambda item: (item.path.name != "test_readme.py", item.path.parent.name != "integration"))


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Hide the user's weights, calibration, counters and host lock."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("FSOD_WEIGHTS", "FSOD_CALIBRATION"):
            patch.delenv(name, raising=False)
        for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "FSOD_POWERCAP_ROOT", "FSOD_HOST_LOCK"):
            patch.setenv(name, str(home / name))
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        patch.setenv("PYTHONPATH", str(ROOT))
        yield


@pytest.fixture(scope="session")
def shared():
    if not SHARED_DIRECTORY.is_dir():
        skip_or_fail(f"needs the datasets and weights in {SHARED_DIRECTORY}")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def coco_weights(shared):
    return shared / "weights/yolov8n.pt"


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A read-only synthetic dataset."""
    return generate_shapes_dataset(
        tmp_path_factory.mktemp("data") / "shapes", NOVEL_CLASSES, {"train": 30, "val": 8, "test": 10}, 1
    )


@pytest.fixture
def shapes_copy(shapes, tmp_path):
    return Path(shutil.copytree(shapes, tmp_path / "shapes"))


@pytest.fixture
def image_path(shapes):
    return shapes / "test/test-000.jpg"


@pytest.fixture
def white_box_sample(tmp_path):
    image = Image.new("RGB", (300, 200))
    image.paste("white", (30, 100, 150, 160))
    image.save(tmp_path / "a.png")
    return Sample(str(tmp_path / "a.png"), "a.png", (Box(0, 0.1, 0.5, 0.5, 0.8),), (300, 200))


@pytest.fixture(scope="session")
def frames(shapes, tmp_path_factory):
    """A directory of 30 images, of which 12 are labelled."""
    directory = Path(shutil.copytree(shapes / "train", tmp_path_factory.mktemp("labelling") / "frames"))
    shutil.copy(shapes / "classes.txt", directory)
    for path in sorted(directory.glob("train-*.txt"))[12:]:
        path.unlink()
    return directory


@pytest.fixture(scope="session")
def stored_formats(tmp_path_factory):
    """Format version -> the extracted files of that release."""
    directories = {}
    for version in (1, 2):
        directories[version] = tmp_path_factory.mktemp(f"format_{version}")
        with tarfile.open(ROOT / f"tests/fixtures/format_{version}.tar.xz") as archive:
            archive.extractall(directories[version])
    return directories


@pytest.fixture(scope="session")
def pretrained_run(tmp_path_factory):
    """A small base model, so that most tests need no external weights. The xdist workers share it."""
    directory = tmp_path_factory.getbasetemp()
    directory = directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory
    run_directory = directory / "pretrained/run"
    with lock_path(directory, on_wait=lambda: None):
        if not run_directory.exists():
            data = generate_shapes_dataset(run_directory.with_name("base"), BASE_CLASSES, {"train": 320, "test": 20}, 0)
            fsod.train(data, "all", weights="none", epochs=7, imgsz=96, out=run_directory, progress=False)
    return fsod.open_run(run_directory)


@pytest.fixture(scope="session")
def train_run(shapes, pretrained_run, tmp_path_factory):
    """`fsod.train` with small defaults."""

    def train(data=shapes, shots=2, **options):
        defaults = {
            "weights": pretrained_run,
            "imgsz": 96,
            "strategy": "head",
            "out": tmp_path_factory.mktemp("runs") / "run",
        }
        return fsod.train(data, shots, progress=False, **defaults | options)

    return train


@pytest.fixture(scope="session")
def trained_run(train_run):
    return train_run(shots=5, epochs=10)


@pytest.fixture(scope="session")
def cross_validated_run(train_run, frames):
    return train_run(frames, None, epochs=12)


@pytest.fixture(scope="session")
def completed_study(shapes, pretrained_run, tmp_path_factory):
    """A study of a dataset with malicious names that was killed, and then resumed with an additional, invalid K."""
    directory = tmp_path_factory.mktemp("study")
    data, out = Path(shutil.copytree(shapes, directory / "<b>$x_$")), directory / "out"
    (data / "classes.txt").write_text("\n".join(MALICIOUS_NAMES))
    process = subprocess.Popen([*FSOD_COMMAND, "study", data, *STUDY_FLAGS, "--weights", pretrained_run, "--out", out])
    wait_until(lambda: any(out.glob("runs/[!.]*")) and any(out.glob("runs/.*")))
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    runs_before_resume = {run_directory: read_tree(run_directory) for run_directory in out.glob("runs/[!.]*")}
    result = fsod.study(data, out, weights=pretrained_run, progress=False, **STUDY_GRID | {"shots": [1, 2, 99]})
    return SimpleNamespace(data=data, out=out, runs_before_resume=runs_before_resume, result=result)


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Run a command in this process, and return its `status`, `stdout` and `stderr`."""
    for logger in map(logging.getLogger, ("fsod", "energy")):  # `main` configures them
        for attribute in ("handlers", "propagate", "level"):
            monkeypatch.setattr(logger, attribute, getattr(logger, attribute))

    def run(*arguments):
        monkeypatch.setattr(
            "sys.argv",
            ["fsod", *(os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in arguments)],
        )
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code or 0, stdout=stdout, stderr=stderr)

    return run


@pytest.fixture
def make_powercap_tree(tmp_path, monkeypatch):
    def make_tree(zones=LAPTOP, **options):
        tree = PowercapTree(tmp_path / "sys", zones, **options)
        monkeypatch.setenv("FSOD_POWERCAP_ROOT", str(tree.root))
        return tree

    probes._warn_once.cache_clear()
    return make_tree


@pytest.fixture(scope="session")
def camera_url(tmp_path_factory):
    """A server with `/clip.mkv`, and with streams of 12 JPEG images that end by `/close`, `/reset` or `/stall`."""
    clip = write_video(tmp_path_factory.mktemp("camera") / "clip.mkv", make_moving_frames(30)).read_bytes()
    make_noise_image(0).save(jpeg := io.BytesIO(), "JPEG")
    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (jpeg.tell(), jpeg.getvalue())
    stop_event = threading.Event()

    class CameraHandler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            name = self.path.split("/")[1]
            if name not in ("clip.mkv", "close", "reset", "stall"):
                return self.send_error(404)
            self.send_response(200)
            if name == "clip.mkv":
                self.send_header("Content-Length", len(clip))
            else:
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(ConnectionError):
                for content in [clip] if name == "clip.mkv" else [part] * 12:
                    self.wfile.write(content)
                    stop_event.wait(0.08)
            if name == "reset":
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                os.close(self.connection.detach())
            return stop_event.wait(30 * (name == "stall"))

    with ThreadingHTTPServer(("127.0.0.1", 0), CameraHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        stop_event.set()
        server.shutdown()
