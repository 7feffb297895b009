"""One run, from a dataset to a run directory: build the task, train, select thresholds, evaluate and save."""

import logging
from pathlib import Path

import yolov8_lite
from energy import Meter
from energy.emissions import write_emissions
from fsod import record_builder
from fsod.config.settings import DEFAULT_CONFIDENCE, Settings
from fsod.data.integrity import verify_task
from fsod.data.leakage import exclude_base_training_images
from fsod.data.loader import read_merged_dataset
from fsod.data.similarity import ThumbnailCache
from fsod.data.task import build_task
from fsod.errors import format_count
from fsod.evaluation.metrics import compute_task_metrics
from fsod.evaluation.thresholds import select_thresholds
from fsod.inference.backends.pytorch import load_detector, predict_samples
from fsod.inference.weights import resolve_weights
from fsod.records.model_metadata import ModelMetadata
from fsod.records.run import EMISSIONS_FILE, MODEL_FILE, find_record_of_model, write_evaluation_files, write_record
from fsod.records.schema import Cost, EnergyEntry, RunRecord, TaskEntry, compute_efficiency_factor
from fsod.training.cross_validation import predict_out_of_fold
from fsod.training.loop import TrainingJob, fit
from fsod.training.model_setup import initialize_detector
from fsod.training.presets import build_recipe
from fsod.training.schedule import create_schedule
from fsod.utils.device import DeviceConfig

logger = logging.getLogger("fsod")


def run_pipeline(
    settings: Settings, config: DeviceConfig, meter: Meter, run_directory: Path, show_progress: bool
) -> RunRecord:
    """Write a run into `run_directory`, with one span of the running `meter` per phase, and return its record."""
    thumbnail_cache = ThumbnailCache(config.threads)
    with meter.span("index"):
        dataset = read_merged_dataset(settings.data, unlabelled=settings.unlabelled)
        task = verify_task(build_task(dataset, settings, thumbnail_cache), config.threads)

    with meter.span("weights"):
        base, base_training_images = None, []
        if weights := resolve_weights(settings.weights):
            base = load_detector(weights)
            base_metadata = ModelMetadata.from_file_metadata(base.metadata, find_record_of_model(weights))
            base_training_images = base_metadata.training_images
        task = exclude_base_training_images(task, base_training_images, dataset, thumbnail_cache)
        recipe = build_recipe(settings, task, from_scratch=base is None)
        strategy = settings.resolve_strategy(from_scratch=base is None)
        job = TrainingJob(task, base, recipe, strategy, settings.seed, config)
        initial_detector, transfer = initialize_detector(base, task.classes, recipe, settings.seed)
        parameters = record_builder.count_parameters(initial_detector, job.strategy, recipe.model)
        task_entry = record_builder.build_task_entry(task, dataset)
        _log_plan(job, task_entry, transfer, parameters.trainable)

    with meter.span("finetune") as finetune:
        schedule = create_schedule(settings, recipe.schedule, meter)
        detector, training = fit(job, meter, schedule, "Training" if show_progress else None)

    with meter.span("folds" if task.folds else "thresholds"):
        if task.folds:
            predictions = predict_out_of_fold(job, training, meter, show_progress)
        else:
            predictions = predict_samples(detector, task.threshold_images, recipe.preprocess, config)
        thresholds = select_thresholds(task.get_threshold_ground_truth(), predictions)

    with meter.span("score"):
        if not task.is_cross_validated:
            predictions = predict_samples(detector, task.query, recipe.preprocess, config)
        ground_truth = task.get_query_ground_truth()
        class_thresholds = [thresholds.get(name, DEFAULT_CONFIDENCE) for name in task.classes]
        metrics = compute_task_metrics(task_entry, ground_truth, predictions, class_thresholds)
        baseline_ap = record_builder.compute_baseline_ap(job, transfer.reused_classes)

    with meter.span("save"):
        record = RunRecord(
            metrics=metrics,
            thresholds=thresholds,
            ef=compute_efficiency_factor(metrics.map50_95, finetune.wh) if metrics else None,
            ef50=compute_efficiency_factor(metrics.map50, finetune.wh) if metrics else None,
            finetune=Cost.from_span(finetune),
            command=None,
            phases={},
            energy=EnergyEntry(**meter.get_provenance(finetune)),
            settings=record_builder.resolve_settings(settings, job, weights, meter),
            asked=settings.model_dump(mode="json"),
            parameters=parameters,
            modules=record_builder.build_module_entries(initial_detector, detector, job.strategy),
            base=record_builder.build_base_entry(weights, transfer, baseline_ap) if weights else None,
            machine=record_builder.build_machine_entry(config.threads),
            training=training if settings.has_budget else training.model_copy(update={"schedule": None}),
            task=task_entry,
        )
        write_evaluation_files(run_directory, ground_truth, predictions)
        record_sha256 = record_builder.hash_record(record.model_dump(mode="json"), run_directory)
        metadata = record_builder.build_model_metadata(record, base_training_images, record_sha256)
        detector.metadata = metadata.to_file_metadata()
        yolov8_lite.save(detector, run_directory / MODEL_FILE)
        gpu_model = record.energy.assumptions.get("gpu_model", "")
        write_emissions(run_directory / EMISSIONS_FILE, finetune, settings.grams_co2_per_kwh, gpu_model)

    record.command, record.phases = record_builder.compute_phase_costs(meter)
    write_record(run_directory, record)
    return record


def _log_plan(job: TrainingJob, task: TaskEntry, transfer: yolov8_lite.TransferReport, trainable_count: int) -> None:
    counts = format_count(len(task.classes), "class"), format_count(len(task.support), "training image")
    logger.info("Task       %s, %s", *counts)
    for message, count in task.data_notes.items():
        logger.info("           %s: %d", message, count)
    if task.exclusions:
        logger.info(
            "           images excluded from a split to prevent leakage: %d (see task.left_out in run.json)",
            len(task.exclusions),
        )
    logger.debug("Query set  %s (%s)", task.query_origin, format_count(len(task.query), "image"))
    if transfer.loaded_keys:
        reused = f"; pretrained outputs for {', '.join(transfer.reused_classes)}" if transfer.reused_classes else ""
        tensor_counts = len(transfer.loaded_keys), len(transfer.new_keys)
        logger.debug("Weights    %d tensors loaded, %d new in detect.cls%s", *tensor_counts, reused)
    device = f"{job.config.precision} on {format_count(job.config.threads, 'thread')}"
    logger.debug("Model      %d trainable parameters, %d px, %s", trainable_count, job.recipe.preprocess.imgsz, device)
