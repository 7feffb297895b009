import pytest
from helpers import ROOT, run_python, write_tree


@pytest.mark.parametrize("installed", [None, "opencv-python", "opencv-contrib-python"])
def test_setup_requires_installed_opencv_build(tmp_path, installed):
    if installed:
        write_tree(tmp_path, {f"{installed.replace('-', '_')}-5.0.dist-info/METADATA": f"Name: {installed}"})
    code = """
import runpy, sys, sysconfig, types
sysconfig.get_path = lambda *_: sys.argv[1]
sys.modules["setuptools"] = types.SimpleNamespace(setup=lambda install_requires, **_: print(*install_requires))
runpy.run_path("setup.py")
"""
    requirements = run_python(code, tmp_path, cwd=ROOT).stdout.split()
    assert [line.partition(">")[0] for line in requirements if "opencv" in line] == [
        installed or "opencv-python-headless"
    ]


def test_probing_is_available_without_submodule_import():
    assert run_python("import fsod; print(fsod.probing.compare.__name__)").stdout == "compare\n"
