"""Checks of the weights, the frozen modules and the model's metadata."""

import json
from collections.abc import Iterator

import torch

from fsod import record_builder
from fsod.audits.context import AuditContext
from fsod.audits.results import CheckResult, compare_values
from fsod.errors import format_count
from fsod.inference.weights import RANDOM_WEIGHTS
from fsod.records.run import RECORD_FILE
from fsod.training.model_setup import initialize_detector, list_frozen_modules
from fsod.utils.device import compute_module_sha256
from yolov8_lite import MODULE_NAMES


def check_origin(run: AuditContext) -> Iterator[CheckResult]:
    """Verify the record against its checksums in the model, which reveals an edited or swapped record."""
    stored = run.metadata
    digests = record_builder.hash_record(json.loads((run.directory / RECORD_FILE).read_bytes()), run.directory)
    mismatches = [
        f"the model comes from a run with a different `{section}`"
        for section in sorted(digests.keys() | stored.record_sha256.keys())
        if digests.get(section) != stored.record_sha256.get(section)
    ]
    base_images = stored.training_images if run.base_skip_reason else run.base_training_images
    expected = record_builder.build_model_metadata(run.record, base_images, stored.record_sha256)
    expected.logit_offset = stored.logit_offset  # the `predictions` and `thresholds` checks verify it
    if not run.rules.stores_threshold_images:
        expected.threshold_sha256 = None
    mismatches += compare_values("the model's metadata", stored, expected)
    claim = f"the model matches the record, and lists {format_count(len(stored.training_images), 'training image')}"
    yield CheckResult.from_mismatches("origin", mismatches, claim)


def check_model(run: AuditContext) -> Iterator[CheckResult]:
    """Verify the checksums, parameter counts and preprocessing of `model.safetensors`."""
    record, detector, strategy = run.record, run.detector, run.options.strategy
    modules = record_builder.build_module_entries(detector, detector, strategy)
    for name, entry in modules.items():
        if entry.trained:  # `check_modules` verifies its initial checksum
            entry.sha256_before = record.modules[name].sha256_before
    parameters = record_builder.count_parameters(detector, strategy, run.recipe.model)
    mismatches = [
        *compare_values("modules", record.modules, modules),
        *compare_values("parameters", record.parameters, parameters),
        *compare_values("settings", run.recipe.preprocess, run.metadata.get_preprocess(detector.image_size_px)),
        *compare_values("format_version", record.format_version, int(detector.metadata.get("format_version", 0))),
    ]
    claim = f"the checksums match; `{strategy}` trains {parameters.trainable:,} of {parameters.total:,} parameters"
    yield CheckResult.from_mismatches("model", mismatches, claim)


def check_modules(run: AuditContext) -> Iterator[CheckResult]:
    """Compare every tensor with the initial model. Frozen modules, including their buffers, must be bit-identical."""
    record = run.record
    if run.has_base_changed:
        yield CheckResult.from_mismatches("modules", [f"{run.base_path} does not have the recorded base checksum"])
        return
    if run.base_skip_reason:
        yield CheckResult.from_skip_reason("modules", run.base_skip_reason)
        return
    initial, transfer = initialize_detector(run.base, record.task.classes, run.recipe, run.options.seed)
    before, after = initial.state_dict(), run.detector.state_dict()
    changed_keys = [key for key, tensor in before.items() if key not in after or not torch.equal(tensor, after[key])]
    mismatches, summaries = [], []
    for name in list_frozen_modules(run.options.strategy, run.recipe.model):
        if count := sum(key.startswith(f"{name}.") for key in changed_keys):
            mismatches.append(f"the frozen {name} differs from the base weights in {format_count(count, 'tensor')}")
    for name in MODULE_NAMES:
        count, total = (sum(key.startswith(f"{name}.") for key in keys) for keys in (changed_keys, before))
        summaries.append(f"{name}: {count} of {total} tensors changed" if count else f"{name}: bit-identical")
        # New weights are random or averaged, so they depend on the CPU and the version of PyTorch.
        is_reproducible = run.has_same_arithmetic or (run.base is not None and name != "detect")
        if is_reproducible and compute_module_sha256(initial.get_submodule(name)) != record.modules[name].sha256_before:
            mismatches.append(f"the {name} did not start from the recorded weights")
    if record.base:
        mismatches += compare_values("base.loaded_tensors", record.base.loaded_tensors, len(transfer.loaded_keys))
        mismatches += compare_values("base.new_tensors", record.base.new_tensors, transfer.new_keys)
    if (record.base is None) != (run.options.weights == RANDOM_WEIGHTS):
        mismatches.append(f"`base` is inconsistent with settings.weights, which is {run.options.weights}")
    claim = f"compared with {run.base_path or 'the seeded initialization'}: {'; '.join(summaries)}"
    yield CheckResult.from_mismatches("modules", mismatches, claim)
