import json
import os
import struct
import zlib

from helpers import DOG_ROW, FLAT_FILES, read_tree, run_python, write_tree
from PIL import Image

import fsod


def make_png_header(side_px):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", side_px, side_px, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + chunk + struct.pack(">I", zlib.crc32(chunk)) + b"\0\0\0\0IDAT"


def test_all_errors_are_listed_without_changing_files(tmp_path, run_cli):
    write_tree(tmp_path, FLAT_FILES | {"a.txt": "9 0.5 0.5 0.1 0.1\n0 0.5\n" + DOG_ROW, "b.jpg": None, "b.txt": ""})
    os.truncate(tmp_path / "b.jpg", 1200)
    files, result = read_tree(tmp_path), run_cli("inspect", tmp_path, "--json")
    assert result.status == 2
    assert json.loads(result.stdout)["splits"]["train"]["boxes"] == {"cat": 0, "dog": 1}
    for text in ("3 errors", "a.txt:1", "a.txt:2", "b.jpg: cannot read"):
        assert text in result.stderr
    assert read_tree(tmp_path) == files


def test_suspicious_annotations_are_reported(tmp_path):
    files = {f"{index}.jpg": None for index in range(25)} | {f"{index}.txt": DOG_ROW for index in range(25)}
    write_tree(tmp_path, files | {"classes.txt": "cat\ndog\nunused", "7.txt": DOG_ROW * 3000 + "0 0.2 0.2 0.1 0.1"})
    rare_class, repeated_boxes, identical_boxes = fsod.inspect(tmp_path).hints
    assert "'cat' is in only 1 training image (7.jpg)" in rare_class
    assert "7.jpg has 2999 repeated boxes" in repeated_boxes
    assert "25 images have the identical box" in identical_boxes


def test_duplicates_across_splits_are_reported(shapes_copy):
    (shapes_copy / "d.yaml").write_text("names: [a, b, c]\ntrain: train\nval: train")
    assert len(fsod.inspect(shapes_copy).duplicates) == 30


def test_summary_shows_max_shots(shapes, run_cli):
    assert "Max shots  10\n" in run_cli("inspect", shapes).stdout


def test_contact_sheet_shows_support_set(shapes, tmp_path):
    fsod.inspect(shapes, shots=3, sheet=tmp_path / "sheet.png")
    assert Image.open(tmp_path / "sheet.png").size == (3 * 324, 3 * 324)


def test_contact_sheet_does_not_overwrite(shapes, tmp_path, run_cli):
    (tmp_path / "sheet.png").write_text("existing")
    assert run_cli("inspect", shapes, "--sheet", tmp_path / "sheet.png").status == 2
    assert (tmp_path / "sheet.png").read_text() == "existing"


def test_oversized_inputs_are_rejected_within_memory_limit(tmp_path):
    aliases = "a0: &a0 [x, x]\n" + "".join(
        f"a{depth + 1}: &a{depth + 1} [{f'*a{depth}, ' * 9}]\n" for depth in range(30)
    )
    entities = "".join(f'<!ENTITY e{depth + 1} "{f"&e{depth};" * 10}">' for depth in range(12))
    cases = {
        "outside the limit": {"classes.txt": "c\nd", "a.png": make_png_header(13_000), "a.txt": DOG_ROW},
        "exceeds limit": {"classes.txt": "c\nd", "a.png": make_png_header(60_000), "a.txt": DOG_ROW},
        "not nested collections": {"d.yaml": aliases + "names: *a30", "a.jpg": None},
        "YAML is nested deeper": {"d.yaml": "names: " + "[" * 100_000, "a.jpg": None},
        "entity": {"a.xml": f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]><annotation>&e12;</annotation>', "a.jpg": None},
        "JSON is nested too deeply": {"x.json": '{"images": ' + "[" * 100_000},
        "per image": FLAT_FILES | {"a.txt": DOG_ROW * 10_001},
        "larger than the limit": FLAT_FILES | {"a.txt": DOG_ROW * 600_000},
        "directories are nested deeper": {"d/" * 40 + "a.jpg": None},
        "loops back": FLAT_FILES,
    }
    directories = [write_tree(tmp_path / str(index), files) for index, files in enumerate(cases.values())]
    (directories[-1] / "loop").symlink_to(directories[-1])
    code = """
import resource, sys, psutil
from fsod import InputError, inspect
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
for directory in sys.argv[1:]:
    try:
        print(inspect(directory).problems)
    except InputError as error:
        print(repr(error))
"""
    for message, line in zip(cases, run_python(code, *directories, timeout=60).stdout.splitlines(), strict=True):
        assert message in line
