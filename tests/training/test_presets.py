import pytest
from helpers import make_recipe, make_support


@pytest.mark.parametrize(("shots", "epochs"), [(1, 10), (2, 30), (3, 30), (5, 30), (10, 200), (30, 200)])
def test_paper_epochs(shots, epochs):
    assert make_recipe(make_support(5 * shots), shots=shots, recipe="paper").schedule.epochs == epochs


@pytest.mark.parametrize(("shots", "mosaic_until"), [(1, 0), (5, 20 / 30)])
def test_paper_disables_mosaic_for_last_ten_epochs(shots, mosaic_until):
    assert make_recipe(make_support(5 * shots), shots=shots, recipe="paper").augmentation.mosaic_until == mosaic_until


@pytest.mark.parametrize(("image_count", "optimizer", "lr"), [(25, "adamw", 0.001111), (10_000, "sgd", 0.01)])
def test_paper_optimizer_depends_on_run_length(image_count, optimizer, lr):
    config = make_recipe(make_support(image_count), shots="all", recipe="paper").optimizer
    assert config.optimizer == optimizer
    assert config.lr == lr


def test_lean_resolution_increases_for_smaller_objects():
    sizes = [make_recipe(make_support(25, side)).preprocess.imgsz for side in (0.6, 0.1, 0.02, 0.001)]
    assert 192 == sizes[0] < sizes[1] < sizes[2] < sizes[3] == 2048


def test_lean_resolution_is_limited_by_native_size():
    assert make_recipe(make_support(25, 0.001, (200, 200))).preprocess.imgsz <= 400


def test_lean_steps_increase_with_task_size():
    steps = [
        make_recipe(make_support(images), classes).schedule.steps
        for images, classes in ((5, 1), (5, 5), (25, 5), (150, 5))
    ]
    assert steps == sorted(set(steps))


def test_steps_and_epochs_are_equivalent():
    assert make_recipe(make_support(24), recipe_values={"steps": 600}, batch=4) == make_recipe(
        make_support(24), epochs=100, batch=4
    )
