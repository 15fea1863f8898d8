"""Defines the base class and the value types that every section of the config is made of."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Name = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    """A frozen group of settings, which refuses unknown keys and conflicting values."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _no_boolean_is_a_number(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        """Refuses `lr: true`, which pydantic would read as 1.0."""
        value = validate(given)
        items = given if isinstance(given, list | tuple) else [given]
        if not isinstance(value, bool) and any(isinstance(item, bool) for item in items):
            raise ValueError("should be a number, not true or false")
        return value

    def _conflicts(self) -> Mapping[str, object]:
        """Returns the message for each setting that could never apply, with whether it is so."""
        return {}

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        refuse_if(self._conflicts())
        return self


def checked(is_valid: Callable[[str], object], message: str = "") -> AfterValidator:
    """Returns a validator that raises what `is_valid` does, or `message.format(text)`."""

    def validate(text: str) -> str:
        if not is_valid(text):
            raise ValueError(message.format(text))
        return text

    return AfterValidator(validate)


def refuse_if(problems: Mapping[str, Any], error: type[Exception] = ValueError) -> None:
    """Raises one error that joins all the messages whose values are true."""
    if found := [message for message, applies in problems.items() if applies]:
        raise error("; ".join(found))


def explain(error: ValidationError) -> str:
    """Returns one line that names each key at fault, with its cause."""
    causes = [e for e in error.errors() if e["type"] != "default_factory_not_called"]
    return "; ".join(map(_explain, causes))


def _explain(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"{key} is required"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    is_unquoted = error["type"] == "string_type" and isinstance(error["input"], int | float)
    hint = ": put quotes around it" if is_unquoted else ""
    return f"{key}: {error['msg'].removeprefix('Input ')}, not {error['input']!r}{hint}"
