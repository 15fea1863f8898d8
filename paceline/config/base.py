"""What every section of the config is made of."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from paceline.net.address import split_address


def _checked_address(address: str) -> str:
    split_address(address)
    return address


Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Name = Annotated[str, Field(min_length=1)]
Address = Annotated[str, AfterValidator(_checked_address)]


class Section(BaseModel):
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


def refuse_if(problems: Mapping[str, Any], error: type[Exception] = ValueError) -> None:
    """Takes each message with whether it applies."""
    if found := [message for message, applies in problems.items() if applies]:
        raise error("; ".join(found))
