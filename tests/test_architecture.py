import ast
import re

import pytest
from helpers import ROOT, run_python

FORBIDDEN_IMPORTS = {
    "yolov8_lite": {"fsod", "energy", "ultralytics", "benchmarks", "tools"},
    "energy": {"torch", "torchvision", "numpy", "fsod", "yolov8_lite", "ultralytics", "benchmarks", "tools"},
    "fsod": {"ultralytics", "benchmarks", "tools"},
}
# A subpackage of `fsod` may import only from the lines above it.
LAYERS = [
    {"errors", "enums"},
    {"utils"},
    {"config"},
    {"media"},
    {"structures"},
    {"records"},
    {"data", "evaluation"},
    {"inference"},
    {"training", "exporters", "active_learning"},
    {"record_builder"},
    {"pipeline"},
    {"commands", "probing"},
    {"studies"},
    {"audits", "reports"},
    {"cli"},
    {"__init__", "__main__"},
]


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN_IMPORTS)
def test_package_has_no_forbidden_imports(package):
    imports = {
        (path.name, name.split(".")[0]) for path in (ROOT / package).rglob("*.py") for name in list_imports(path)
    }
    violations = {(file_name, name) for file_name, name in imports if name in FORBIDDEN_IMPORTS[package]}
    assert violations <= {("ultralytics_subprocess.py", "ultralytics")}


def test_subpackage_imports_follow_layer_order():
    layer_indices = {name: index for index, names in enumerate(LAYERS) for name in names}
    for path in (ROOT / "fsod").rglob("*.py"):
        importer = path.relative_to(ROOT / "fsod").parts[0].removesuffix(".py")
        imported = {name.split(".")[1] for name in list_imports(path) if name.startswith("fsod.")} - {importer}
        assert all(layer_indices[name] < layer_indices[importer] for name in imported), path


@pytest.mark.parametrize(
    ("statement", "excluded"),
    [
        ("import energy", {"torch", "numpy", "pyRAPL", "codecarbon", "fsod"}),
        (
            "from fsod.cli import app; app(['--help'], standalone_mode=False)",
            {"torch", "numpy", "pydantic", "PIL", "cv2", "matplotlib"},
        ),
        ("from fsod import train", {"torch", "numpy"}),
    ],
)
def test_heavy_modules_are_imported_lazily(statement, excluded):
    assert not excluded & set(run_python(f"import sys; {statement}; print(*sys.modules)", check=True).stdout.split())


def test_documentation_links_resolve():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [
        (page, *link.partition("#")[::2])
        for page in pages
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())
    ]
    assert links
    for page, relative_path, anchor in links:
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), f"{page.name}: {relative_path}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], (
                page.name
            )
