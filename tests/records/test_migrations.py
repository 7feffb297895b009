import json
import shutil

import pytest
from helpers import edit_json, write_tree

import fsod
from energy.calibration import load_calibration
from fsod.config.recipe import RECIPE_FIELDS
from fsod.enums import ExclusionReason, QueryRule
from fsod.records.migrations import _FORMAT_2_RECIPE_FIELDS
from fsod.studies.manifest import ContentHasher, read_manifest


def flatten_document(value, path=()):
    """Return path -> leaf value, with the current names of recipe fields."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        leaf_path: leaf
        for key, item in items
        for leaf_path, leaf in flatten_document(item, (*path, _FORMAT_2_RECIPE_FIELDS.get(key, key))).items()
    }


@pytest.mark.parametrize("version", [1, 2])
def test_run_migration_preserves_every_value(stored_formats, version):
    paths = list(stored_formats[version].rglob("run.json"))
    assert len(paths) >= 3
    for path in paths:
        record = fsod.read_record(path.parent)
        assert (
            flatten_document(json.loads(path.read_text())).items()
            <= flatten_document(record.model_dump(mode="json")).items()
        )
        assert RECIPE_FIELDS.keys() <= record.settings.keys()


@pytest.mark.parametrize("version", [1, 2])
def test_study_migration_preserves_every_value(stored_formats, version):
    directory = stored_formats[version] / "study"
    stored = flatten_document(json.loads((directory / "study.json").read_text()))
    assert stored.items() <= flatten_document(read_manifest(directory).model_dump(mode="json")).items()


def test_format_1_study_moves_recipe_values_to_options(stored_formats, tmp_path):
    shutil.copy(stored_formats[1] / "study/study.json", tmp_path)
    edit_json(
        tmp_path / "study.json", lambda manifest: manifest["settings"].update(batch=None, recipe_values={"batch": 2})
    )
    settings = read_manifest(tmp_path).settings
    assert settings["batch"] == 2
    assert settings["recipe_values"] == {}


@pytest.mark.parametrize(
    ("name", "rule"), [("run", QueryRule.TEST_SPLIT), ("cross_validated_run", QueryRule.CROSS_VALIDATION)]
)
def test_query_sentence_becomes_enum(stored_formats, name, rule):
    assert fsod.read_record(stored_formats[2] / name).task.query_rule is rule


def test_exclusion_sentences_become_enums(stored_formats):
    assert set(fsod.read_record(stored_formats[2] / "run").task.exclusions.values()) == {ExclusionReason.DUPLICATE}


def test_newer_format_is_rejected(stored_formats, tmp_path):
    shutil.copy(stored_formats[2] / "run/run.json", tmp_path)
    edit_json(tmp_path / "run.json", lambda record: record.update(format_version=99))
    with pytest.raises(fsod.InputError, match="upgrade fsod-energy"):
        fsod.read_record(tmp_path)


def test_format_1_calibration_loads(stored_formats):
    assert load_calibration(stored_formats[1] / "calibration.json").predict_watts(0.25) == 12.5


def test_dataset_checksum_is_stable(tmp_path):
    files = {"classes.txt": "cat", "train/a.png": bytes.fromhex("70696374757265"), "train/a.txt": "0 0.5 0.5 0.25 0.5"}
    checksum = ContentHasher().hash_dataset(fsod.read_dataset(write_tree(tmp_path, files)))
    assert checksum == "a59b59cf21c015907b643952034bd35c25b0dc636f9f7121358f3fbbe2e1d3e0"
