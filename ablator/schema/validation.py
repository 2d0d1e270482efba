"""Conversion of pydantic's validation errors to one `InputError`."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from core.config.keys import KEYS
from core.utils.errors import InputError, format_unknown_choice

ModelT = TypeVar("ModelT", bound=BaseModel)


def format_validation_error(error: ValidationError) -> str:
    message = error.errors()[0]["msg"].removeprefix("Value error, ")
    return message[0].lower() + message[1:]


def validate_section(model: type[ModelT], values: Mapping[str, Any], location: str) -> ModelT:
    """Validate one section of a grid file. `location` prefixes the error message."""
    for key in values.keys() - model.model_fields.keys():
        if key in KEYS:
            raise InputError(f"{location}: {key} belongs under [grid], or in a table's `set`")
        raise InputError(f"{location}: {format_unknown_choice('key', key, model.model_fields)}")
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{location}: {error.errors()[0]['loc'][0]}: {format_validation_error(error)}") from None
