"""Constrained option types, and validation errors that name the option, its value and the valid values."""

import difflib
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from fsod.errors import InputError

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
ImageSize = Annotated[int, Field(ge=64, le=4096, multiple_of=32)]
BatchSize = Annotated[int, Field(ge=1, le=1024)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Options(BaseModel):
    """An immutable group of validated options."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def parse_values(cls, **values: Any) -> Self:
        """Return the validated options, or raise `InputError`."""
        try:
            return cls(**values)
        except ValidationError as error:
            details = error.errors()[0]
            if details["type"] == "extra_forbidden":
                raise make_unknown_option_error(str(details["loc"][0]), cls.model_fields) from None
            if details["type"] == "missing" and len(details["loc"]) == 1:
                raise InputError(f"`{details['loc'][0]}` is missing") from None
            if not details["loc"]:  # raised by a model validator
                raise InputError(details["msg"].removeprefix("Value error, ")) from None
            raise make_invalid_value_error(details["loc"][0], details["input"], details["msg"]) from None


def parse_option(name: str, value: object, annotation: Any) -> Any:
    """Return `value` converted to the type `annotation`, or raise `InputError`."""
    try:
        return _get_adapter(annotation).validate_python(value)
    except ValidationError as error:
        raise make_invalid_value_error(name, value, error.errors()[0]["msg"]) from None


def make_invalid_value_error(name: object, value: object, pydantic_message: str) -> InputError:
    """Return the error for an option that failed validation."""
    requirement = pydantic_message.removeprefix("Value error, ").replace("Input should", "it should")
    return InputError(f"invalid value {value!r} for {name}: {requirement}")


def make_unknown_option_error(name: str, valid_names: Iterable[str]) -> InputError:
    """Return the error for a misspelled option, with the closest valid name or else all of them."""
    matches = difflib.get_close_matches(name, valid_names := list(valid_names), 1)
    fix = f"did you mean `{matches[0]}`?" if matches else f"expected one of {', '.join(valid_names)}"
    return InputError(f"unknown option `{name}`; {fix}")


@cache
def _get_adapter(annotation: Any) -> TypeAdapter:
    return TypeAdapter(annotation)
