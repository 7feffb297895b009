"""The options of a run, which are validated before anything is loaded."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_core import to_jsonable_python

from energy.emissions import WORLD_GRAMS_CO2_PER_KWH
from fsod.config.recipe import RECIPE_FIELDS, RecipeOverrides
from fsod.config.validation import (
    BatchSize,
    ImageSize,
    NonNegativeFloat,
    Options,
    PositiveFloat,
    PositiveInt,
    Seed,
    make_unknown_option_error,
)
from fsod.enums import Flips, Precision, RecipeName, Selection, Strategy, Unlabelled

DEFAULT_CONFIDENCE = 0.25  # for a class with no stored threshold
_RECIPE_OPTIONS = {"epochs", "imgsz", "batch", "lr", "flips"}  # recipe fields that are also settings


def _require_device_name(device: str) -> str:
    if not re.fullmatch(r"(cpu|cuda)(:(0|[1-9]\d?))?", device):
        raise ValueError("it should be cpu, cuda or cuda:N")
    return device


PathString = Annotated[str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]


class DeviceOptions(Options):
    """Where and in which precision a model runs. `threads=None` means all usable physical cores."""

    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    device: Annotated[str, AfterValidator(_require_device_name)] = "cpu"
    precision: Precision = Precision.AUTO


class Settings(DeviceOptions):
    """The options of `fsod train`. None defers a value to the recipe or to the machine."""

    data: PathString | Annotated[list[PathString], Field(min_length=2)]
    shots: PositiveInt | Literal["all"] | None = None
    strategy: Strategy | None = None
    select: Selection = Selection.LAST
    recipe: RecipeName = RecipeName.LEAN
    seed: Seed = 0
    classes: list[str] | None = None
    unlabelled: Unlabelled | None = None
    folds: Annotated[int, Field(ge=0, le=20)] | None = None
    weights: PathString | None = None
    epochs: PositiveInt | None = None
    imgsz: ImageSize | None = None
    batch: BatchSize | None = None
    lr: PositiveFloat | None = None
    flips: Flips | None = None
    budget_wh: PositiveFloat | None = None
    budget_seconds: PositiveFloat | None = None
    probe: str | None = None
    tdp: PositiveFloat | None = None
    grams_co2_per_kwh: NonNegativeFloat = WORLD_GRAMS_CO2_PER_KWH
    recipe_values: dict[str, Any] = {}  # any other recipe field

    @property
    def shot_count(self) -> int | None:
        """K, or None if every labelled image is used."""
        return self.shots if isinstance(self.shots, int) else None

    @property
    def has_budget(self) -> bool:
        """Whether time or energy determines the number of steps."""
        return bool(self.budget_wh or self.budget_seconds)

    @property
    def recipe_overrides(self) -> RecipeOverrides:
        """The recipe values that were set, as options or in `recipe_values`."""
        values = self.model_dump(include=_RECIPE_OPTIONS, exclude_none=True) | self.recipe_values
        return RecipeOverrides.parse_values(**values)

    def resolve_strategy(self, from_scratch: bool) -> Strategy:
        """Return the requested strategy, or the recipe's default."""
        default = Strategy.HEAD if self.recipe == RecipeName.PAPER and not from_scratch else Strategy.FULL
        return self.strategy or default

    @model_validator(mode="before")
    @classmethod
    def _normalize_recipe_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Move recipe values that are also settings to those settings, and convert the rest to JSON types."""
        if not isinstance(values.get("recipe_values"), dict):
            return values
        values, recipe_values = dict(values), to_jsonable_python(values["recipe_values"], fallback=float)
        if unknown_names := recipe_values.keys() - RECIPE_FIELDS.keys():
            raise ValueError(f"recipe_values: {make_unknown_option_error(min(unknown_names), RECIPE_FIELDS)}")
        for name in sorted(recipe_values.keys() & _RECIPE_OPTIONS):
            if values.get(name) not in (None, recipe_values[name]):
                raise ValueError(
                    f"{name} is {values[name]} as an option and {recipe_values[name]} in recipe_values; set only one"
                )
            values[name] = recipe_values.pop(name)
        return values | {"recipe_values": recipe_values}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        lengths = {
            "epochs": self.epochs,
            "steps": self.recipe_overrides.steps,
            "budget_wh": self.budget_wh,
            "budget_seconds": self.budget_seconds,
        }
        if len(conflicts := [f"{name}={value:g}" for name, value in lengths.items() if value]) > 1:
            raise ValueError(f"{' and '.join(conflicts)} each set the length of training; set only one")
        if self.folds == 1:
            raise ValueError("invalid value 1 for folds: it should be 2 or more, or 0 to disable cross-validation")
        if self.folds and self.select == Selection.BEST:
            raise ValueError(f"folds={self.folds} trains on every image, but select=best holds some out; set only one")
        return self
