"""The types of which a YAML file's model is built.

The YAML layer passes every scalar on as text, and these types decide what it means. That is why
`language: no` is Norwegian and `tenant: 007` keeps its zeros. From Python, they also take plain
numbers: seconds for a duration, bytes for a size.
"""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    WithJsonSchema,
    model_validator,
)

from controller.policy import notation
from controller.policy.spelling import advice, folded

_T = TypeVar("_T")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Section(BaseModel):
    """A mapping in a file. It is immutable, and an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_unset(cls, data: object) -> object:
        """Commenting out a section's lines leaves its key behind, with no value."""
        if not isinstance(data, dict):
            return data
        known = {field.alias or name for name, field in cls.model_fields.items()}
        return {key: value for key, value in data.items() if value is not None or key not in known}


def one_of(*words: str | Iterable[str]) -> BeforeValidator:
    """A case-blind choice: `Annotated[WhenFull, one_of(WhenFull)]`, or `one_of("a", "b")` on a Literal."""
    valid = [str(each) for word in words for each in ([word] if isinstance(word, str) else word)]
    by_folded = {folded(word): word for word in valid}

    def choose(value: object) -> str:
        if not isinstance(value, str):
            raise ValueError(f"expected one of {', '.join(valid)}")
        if folded(value) not in by_folded:
            raise ValueError(f"unknown value {value!r}; {advice(value, valid)}")
        return by_folded[folded(value)]

    return BeforeValidator(choose)


def _duration(value: object) -> object:
    return notation.parse_duration_s(value) if isinstance(value, str) else value


def _size(value: object) -> object:
    return notation.parse_size_bytes(value) if isinstance(value, str) else value


def _number(value: object) -> object:
    return float(notation.parse_number(value)) if isinstance(value, str) else value


def whole_number(value: object) -> object:
    if not isinstance(value, str):
        return value
    number = notation.parse_number(value, whole=True)
    if number != number.to_integral_value():
        raise ValueError(f"{value!r} is not a whole number")
    return int(number)


def _percentile(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if text == "median":
        return 50.0
    parts = re.fullmatch(r"(?:p\s*)?([\d.,]+)\s*(%|th|st|nd|rd)?", text)
    if not parts:
        raise ValueError(f"{value!r} is not a percentile; write it as 95, p95 or 95%")
    # Nothing this small has thousands, so a comma is a decimal mark.
    number = notation.parse_number(parts[1].replace(",", "."))
    if 0 < number <= 1 and parts[2] != "%":
        meant = f"{(number * 100).normalize():f}" if number < 1 else "99.9"
        raise ValueError(f"{value!r} is ambiguous; write {meant} for {meant}%, or {number}% if you mean that")
    if not 0 < number < 100:
        raise ValueError(f"{value!r} must be above 0 and below 100, such as {_within_range(number)}")
    return float(number)


def _within_range(number: Decimal) -> str:
    """`p999` is a common way to write 99.9."""
    digits = str(number)
    return f"99.{digits[2:]}" if digits.startswith("99") and digits.isdigit() else "99.9"


def _boolean(value: object) -> object:
    if not isinstance(value, str):
        return value
    if folded(value) not in _TRUTH:
        raise ValueError(f"{value!r} is neither true nor false")
    return _TRUTH[folded(value)]


def _name(value: str) -> str:
    # Joiners are not "printable", but Persian words and some emoji need them.
    if not value.strip() or not re.sub("[\u200c\u200d]", "", value).isprintable():
        raise ValueError(f"{value!r} is not a name; it must be one line of visible text")
    return value.strip()


def _positive(value: float) -> float:
    if value <= 0:
        raise ValueError("must be more than 0")
    return value


def _shown_as(title: str, *types: str) -> WithJsonSchema:
    schema: dict[str, Any] = {"title": title, "type": list(types) if len(types) > 1 else types[0]}
    return WithJsonSchema(schema)


def _listed(value: object) -> object:
    return [each for each in value.split(",") if each.strip()] if isinstance(value, str) else value


Duration = Annotated[  # seconds, 0 or more
    float,
    Field(ge=0),
    BeforeValidator(_duration),
    PlainSerializer(notation.format_duration, when_used="json"),
    _shown_as("duration", "string"),
]
PositiveDuration = Annotated[Duration, AfterValidator(_positive)]
ByteSize = Annotated[  # bytes, 1 or more
    int,
    Field(gt=0),
    BeforeValidator(_size),
    PlainSerializer(notation.format_size, when_used="json"),
    _shown_as("size", "string"),
]
Percentile = Annotated[
    float, Field(gt=0, lt=100), BeforeValidator(_percentile), _shown_as("percentile", "number", "string")
]
Count = Annotated[int, Field(ge=1), BeforeValidator(whole_number)]
CountFromZero = Annotated[int, Field(ge=0), BeforeValidator(whole_number)]
Number = Annotated[float, BeforeValidator(_number)]
PositiveNumber = Annotated[float, Field(gt=0), BeforeValidator(_number)]
Boolean = Annotated[bool, BeforeValidator(_boolean)]
Name = Annotated[str, Field(max_length=200), AfterValidator(_name)]
Words = Annotated[tuple[_T, ...], BeforeValidator(_listed)]  # `[a, b]`, or just `a` or `a, b`
