import csv
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import MALICIOUS_NAMES, STUDY_GRID, ParsedPage, edit_json, read_tree, run_python, skip_or_fail, write_tree

import fsod
from fsod.data.synthetic import NOVEL_CLASSES, generate_shapes_dataset
from fsod.reports import study_plots
from fsod.reports.aggregation import align_query_sets, read_results
from fsod.reports.components import EmbeddedImage
from fsod.reports.loaded_run import load_runs
from fsod.reports.run_comparison import build_pairwise_table
from fsod.studies.manifest import read_manifest


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def study_page(completed_study, tmp_path_factory):
    return fsod.report(completed_study.out, tmp_path_factory.mktemp("report"))


@pytest.fixture
def study_copy(completed_study, tmp_path):
    return Path(shutil.copytree(completed_study.out, tmp_path / "study"))


@pytest.fixture
def plotted_groups(monkeypatch):
    """Skip rendering, and collect the groups of all plots."""
    groups = []

    def record_groups(title, draw):
        groups.extend(draw.args[-1])
        return EmbeddedImage(title, ".png", b"")

    monkeypatch.setattr(study_plots, "render_plot", record_groups)
    return groups


def test_study_page_embeds_all_images(study_page):
    sources = ParsedPage(study_page.read_text()).sources
    assert len(sources) == len([*study_page.parent.glob("*.png"), *study_page.parent.glob("*.jpg")]) == 6
    assert all(source.startswith("data:image/") for source in sources)


def test_study_report_escapes_names(study_page):
    page = ParsedPage(study_page.read_text())
    assert page.tags.isdisjoint({"script", "b"})
    assert set(MALICIOUS_NAMES) <= set(page.texts)
    assert read_csv(study_page.with_name("classes.csv"))[1]["class"] == f"'{MALICIOUS_NAMES[1]}"
    assert "<script>" not in study_page.with_name("report.md").read_text()


@pytest.mark.parametrize("text", ["2 failed, 0 pending", "Estimated energy (", "10.1109/RAGE62451", "g of CO2"])
def test_study_page_states_failures_and_methods(study_page, text):
    assert study_page.read_text().count(text) == 1


def test_study_page_renders_in_chromium(study_page, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        skip_or_fail("needs Chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [chromium, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}"]
    page = ParsedPage(
        subprocess.run([*command, study_page.as_uri()], capture_output=True, text=True, timeout=120).stdout
    )
    assert {"out: few-shot study", *MALICIOUS_NAMES} <= set(page.texts)


def test_writing_reports_does_not_import_pytorch(completed_study, trained_run, tmp_path):
    code = (
        "import sys, fsod; fsod.report(sys.argv[1], 'a'); fsod.report(sys.argv[2], 'b'); print('torch' in sys.modules)"
    )
    assert run_python(code, completed_study.out, trained_run.folder, cwd=tmp_path).stdout == "False\n"


@pytest.mark.parametrize(
    "mutate",
    [
        lambda record: record["energy"].update(probe="rapl", measured=True),
        lambda record: record["machine"].update(cpu="Another CPU"),
        lambda record: record["machine"].update(instruction_set="another"),
        lambda record: record["machine"]["packages"].update({"fsod-energy": "99"}),
    ],
    ids=["probe", "cpu", "instruction set", "release"],
)
def test_incomparable_energy_has_separate_label(study_copy, plotted_groups, mutate):
    edit_json(next(study_copy.glob("runs/*/run.json")), mutate)
    assert len({row["energy"] for row in read_csv(fsod.report(study_copy).with_name("results.csv"))}) == 2


def test_contended_runs_are_flagged_and_not_ranked(study_copy, plotted_groups):
    for path in study_copy.glob("runs/*-k1-*/run.json"):
        edit_json(path, lambda record: record["energy"].update(counts_others=True, other_cpu_share=0.5))
    directory = fsod.report(study_copy).parent
    assert {(row["shots"], row["spoiled"]) for row in read_csv(directory / "runs.csv")} == {
        ("1", "True"),
        ("2", "False"),
    }
    assert "K = 1" not in (directory / "budgets.csv").read_text()
    assert {group.shots for group in plotted_groups} == {2}


def test_rebuild_removes_only_stale_generated_files(study_copy, plotted_groups):
    user_files = {"notes.md": "text", "map-edited.csv": "1", "slides/figure-3-1.png": None}
    directory = write_tree(fsod.report(study_copy).parent, user_files)
    shutil.rmtree(study_copy / "runs")
    assert "0 of 6 trials" in fsod.report(study_copy).read_text()
    assert set(map(str, read_tree(directory))) == {"report.html", "report.md", "results.csv", "runs.csv", *user_files}


def test_failed_rebuild_preserves_report(study_copy, plotted_groups, monkeypatch):
    files = read_tree(fsod.report(study_copy).parent)
    monkeypatch.setattr("fsod.reports.study_report.write_page", lambda *_, **__: Path("/dev/full").write_text("x"))
    with pytest.raises(fsod.RunError, match="No space left"):
        fsod.report(study_copy)
    assert read_tree(study_copy / "report") == files


@pytest.fixture(scope="module")
def study_without_test_split(shapes, pretrained_run, tmp_path_factory):
    """With only one validation, `best` and `last` have identical weights."""
    directory = tmp_path_factory.mktemp("no_test_split")
    data = shutil.copytree(shapes, directory / "data", ignore=lambda *_: ["test"])
    grid = STUDY_GRID | {"shots": [5], "strategies": ["head"], "select": ["last", "best"], "imgsz": 96, "epochs": 4}
    return fsod.study(data, directory / "out", weights=pretrained_run, recipe_values={"validations": 1}, **grid).folder


def test_last_is_reevaluated_on_query_set_of_best(study_without_test_split):
    last, best = read_results(study_without_test_split, read_manifest(study_without_test_split))[0]
    (aligned_last, _), _ = align_query_sets([last, best], study_without_test_split)
    assert last.record.modules == best.record.modules
    assert last.record.metrics.map50_95 != pytest.approx(best.record.metrics.map50_95, abs=0.1)
    assert aligned_last.record.metrics.map50_95 == pytest.approx(best.record.metrics.map50_95, abs=0.004)


def test_hypotheses_use_aligned_metrics_and_tables_use_recorded(study_without_test_split, plotted_groups, tmp_path):
    directory = fsod.report(study_without_test_split, tmp_path).parent
    markdown = (directory / "report.md").read_text()
    results = read_results(study_without_test_split, read_manifest(study_without_test_split))[0]
    assert re.search(r"mAP of best minus last is above 0 \(-?0.00,", markdown)
    assert "has no test split" in markdown
    assert [float(row["map_mean"]) for row in read_csv(directory / "results.csv")] == [
        record.metrics.map50_95 for _, record in results
    ]


def test_run_with_corrupt_predictions_is_excluded(study_without_test_split, tmp_path, plotted_groups):
    study = Path(shutil.copytree(study_without_test_split, tmp_path / "study"))
    next(study.glob("runs/*-last-*/predictions.json")).write_text("[{")
    assert "last-lean-seed0 is excluded" in fsod.report(study).read_text()
    assert {group.select for group in plotted_groups} == {"best"}


@pytest.fixture
def malicious_run(train_run, shapes_copy):
    (shapes_copy / "classes.txt").write_text("\n".join(MALICIOUS_NAMES))
    return train_run(shapes_copy, epochs=3)


def test_run_page_shows_errors_and_escapes_names(malicious_run):
    page = ParsedPage(fsod.report(malicious_run).read_text())
    assert "script" not in page.tags
    assert {*MALICIOUS_NAMES, f"mAP50-95 {malicious_run.metrics.map50_95:.1f}"} <= set(page.texts)
    assert any(re.match(r"test/.*jpg: ", text) for text in page.texts)
    assert {source[:15] for source in page.sources} == {"data:image/png;", "data:image/jpeg"}


def test_run_report_does_not_modify_run(malicious_run, run_cli):
    files = read_tree(malicious_run.folder)
    assert [run_cli("report", malicious_run).status for _ in range(2)] == [0, 0]
    assert files.items() < read_tree(malicious_run.folder).items()


def test_run_page_locates_moved_dataset(malicious_run, shapes_copy, tmp_path):
    expected = fsod.report(malicious_run).read_text()
    moved_data = shapes_copy.rename(tmp_path / "moved")
    assert "the dataset has moved" in fsod.report(malicious_run).read_text()
    assert fsod.report(malicious_run, data=moved_data).read_text() == expected


def compare_runs(first, second):
    runs = load_runs([first.folder, second.folder], None)
    table = build_pairwise_table([run._replace(name=name) for run, name in zip(runs, ("first", "second"), strict=True)])
    return dict(zip(table.header, *table.rows, strict=True))


def test_runs_are_paired_by_class_name(trained_run, train_run, tmp_path):
    weak_run = train_run(shots=1, epochs=1, classes=trained_run.task.classes[::-1])
    row = compare_runs(trained_run, weak_run)
    assert row["shared images"] == 10
    assert row["second mAP"] == f"{weak_run.metrics.map50_95:.1f}"
    assert row["conclusion"] == "first is better"
    assert "is better" in fsod.report([weak_run, trained_run], tmp_path).read_text()


def test_identical_runs_do_not_differ(trained_run):
    assert compare_runs(trained_run, trained_run)["conclusion"] == "no significant difference"


def test_runs_without_shared_images_are_not_comparable(trained_run, cross_validated_run):
    assert compare_runs(trained_run, cross_validated_run)["conclusion"] == "not comparable"


def test_run_page_has_loss_curve_and_whole_images(trained_run, tmp_path):
    page = fsod.report(trained_run, tmp_path).read_text()
    assert len(trained_run.training.losses) == trained_run.training.steps
    assert "Training loss of the final model" in page
    assert "Whole images" in page


def test_runs_are_compared_on_new_data(trained_run, cross_validated_run, tmp_path):
    data = generate_shapes_dataset(tmp_path / "darker", NOVEL_CLASSES, {"train": 7}, seed=9)
    runs = [trained_run, cross_validated_run]
    texts = "".join(ParsedPage(fsod.report(runs, tmp_path / "new", data=data).read_text()).texts)
    for run in runs:
        assert f"mAP50-95 {fsod.evaluate(run, data).map50_95:.1f}" in texts
    assert "on 7 images (new)" in texts
    assert "compared on the images of darker" in texts
    assert "pass --data" in fsod.report(runs, tmp_path / "old").read_text()


def test_report_rejects_data_that_trained_a_run(trained_run, cross_validated_run, frames, tmp_path):
    with pytest.raises(fsod.InputError, match="trained or validated on all 12 images"):
        fsod.report([trained_run, cross_validated_run], tmp_path, data=frames)
