"""The types of which a YAML file's model is built.

The YAML layer passes every scalar on as text, and these types decide what it means. That is why
`language: no` is Norwegian and `tenant: 007` keeps its zeros. From Python, they also take plain
numbers: seconds for a duration, bytes for a size. What could be read in two ways is refused.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from controller.policy.problems import KeyPath, advice, choose, folded

_SECONDS = {
    **dict.fromkeys(("ms", "msec", "msecs", "millisecond", "milliseconds"), Decimal("0.001")),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), Decimal(1)),
    **dict.fromkeys(("min", "m", "mins", "minute", "minutes"), Decimal(60)),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), Decimal(3600)),
    **dict.fromkeys(("d", "day", "days"), Decimal(86_400)),
}
_BINARY_BYTES = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
_DECIMAL_BYTES = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3}
_BYTES = {
    spelling.lower(): Decimal(size)
    for unit, size in (_BINARY_BYTES | _DECIMAL_BYTES).items()
    for spelling in (unit, unit.removesuffix("B"))
} | dict.fromkeys(("b", "byte", "bytes"), Decimal(1))

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([_\s',])\d{3}(\1\d{3})*(\.\d+)?")
_TERM = re.compile(r"([+-]?\.?\d[\d.,_'\s]*(?:e[+-]?\d+)?)\s*([^\W\d_]+)\s*")
_LONGEST_QUANTITY = 64
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_T = TypeVar("_T")


def parse_number(text: str, *, whole: bool = False) -> Decimal:
    """Read `1.5`, `1,5`, `1e3` or `10_000`. In a `whole` number, a comma can only group thousands."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if len(text) > _LONGEST_QUANTITY:
        raise ValueError("is too long to be a number")
    # Three digits after a lone mark are thousands in one country and decimals in another.
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}" + (r"\.\d{3}" if whole else r",\d{3}"), text):
        as_decimal = Decimal(text.replace(",", ".")).normalize()
        raise ValueError(f"{text!r} is ambiguous; write {re.sub('[.,]', '', text)} or {as_decimal:f}")
    if grouped := _GROUPED.fullmatch(text):
        return Decimal(text.replace(grouped[1], ""))
    if _PLAIN.fullmatch(with_point := text.replace(",", ".")):
        return Decimal(with_point)
    raise ValueError(f"{text!r} is not a number")


def parse_duration_s(text: str) -> float:
    """Read `2s`, `2 s`, `2000ms`, `2 min` or `1m30s`."""
    if slip := re.fullmatch(r"([1-9]\d{0,2})\.(\d{3})\s*ms", text.strip(), re.IGNORECASE):
        raise ValueError(f"{text!r} is ambiguous; write {slip[1]}{slip[2]}ms, or use fewer decimals")
    return float(_quantity(text, _SECONDS, kind="duration", usual_units=("s", "ms", "min")))


def parse_size_bytes(text: str) -> int:
    """Read `25MB` (powers of 1000) or `25 MiB` (powers of 1024)."""
    return int(_quantity(text, _BYTES, kind="size", usual_units=("MB", "MiB", "B")))


def format_duration(seconds: float) -> str:
    if seconds >= 3600 and seconds % 3600 == 0:
        return f"{seconds // 3600:.0f}h"
    return f"{Decimal(repr(seconds)).normalize():f}s" if math.isfinite(seconds) else "unlimited"


def format_size(size_bytes: int) -> str:
    units = sorted((_BINARY_BYTES | _DECIMAL_BYTES).items(), key=lambda unit: -unit[1])
    exact = (f"{size_bytes // size}{name}" for name, size in units if size_bytes and size_bytes % size == 0)
    return next(exact, f"{size_bytes}B")


def _quantity(text: str, units: Mapping[str, Decimal], kind: str, usual_units: tuple[str, ...]) -> Decimal:
    text = text.strip()
    if len(text) > _LONGEST_QUANTITY:
        raise ValueError(f"is too long to be a {kind}")
    if _PLAIN.fullmatch(text.replace(",", ".")):
        if Decimal(text.replace(",", ".")) == 0:
            return Decimal(0)
        raise ValueError(f"{text!r} has no unit; write {' or '.join(text + unit for unit in usual_units)}")
    terms = list(_TERM.finditer(text))
    if not terms or "".join(term[0] for term in terms) != text:
        raise ValueError(f"{text!r} is not a {kind}; write a number and a unit, such as 2{usual_units[0]}")
    total, previous_scale = Decimal(0), None
    for number, unit in (term.groups() for term in terms):
        if (scale := units.get(unit.lower())) is None:
            raise ValueError(f"{text!r} has the unknown unit {unit!r}; {advice(unit, units)}")
        if previous_scale is not None and scale >= previous_scale:
            raise ValueError(f"{text!r} is not one {kind}; its units must go from larger to smaller")
        if number.startswith("-"):
            raise ValueError(f"{text!r} is negative, which a {kind} cannot be")
        total, previous_scale = total + parse_number(number) * scale, scale
    return total


def distinct_names(noun: str) -> WrapValidator:
    """For a list of sections with a `name` each. One that has none is named for its place."""

    def validate(items: object, handler: ValidatorFunctionWrapHandler) -> object:
        if not isinstance(items, list | tuple):
            return handler(items)
        named, seen = [], set()
        repeats: dict[KeyPath, str] = {}
        for index, item in enumerate(items):
            if isinstance(item, dict) and item.get("name") is None:
                item = item | {"name": f"{noun}-{index + 1}"}
            named.append(item)
            name = item["name"] if isinstance(item, dict) else getattr(item, "name", None)
            if isinstance(name, str):
                if name.strip() in seen:
                    repeats[index, "name"] = f"duplicate name; an earlier {noun} is also called {name!r}"
                seen.add(name.strip())
        return _with_repeats(named, handler, repeats)

    return WrapValidator(validate)


def distinct_keys(meaning: Callable[[str], str]) -> WrapValidator:
    """For a mapping in which two spellings, such as `en` and `English`, can be one key."""

    def validate(mapping: object, handler: ValidatorFunctionWrapHandler) -> object:
        first_spelling: dict[str, str] = {}
        repeats: dict[KeyPath, str] = {}
        for key in mapping if isinstance(mapping, dict) else ():
            with suppress(ValueError):  # the handler reports a key that means nothing
                if (first := first_spelling.setdefault(meaning(key), key)) != key:
                    repeats[(key,)] = f"duplicate key; it means the same as {first!r}"
        return _with_repeats(mapping, handler, repeats)

    return WrapValidator(validate)


def _with_repeats(
    value: object, handler: ValidatorFunctionWrapHandler, repeats: dict[KeyPath, str]
) -> object:
    """Validate the members too, so that a repeat is reported together with any other mistake."""
    if not repeats:
        return handler(value)
    try:
        handler(value)
    except ValidationError as invalid:
        raise mistakes_at(repeats, invalid.errors()) from None
    raise mistakes_at(repeats)


def mistakes_at(causes: Mapping[KeyPath, str], others: Iterable[Any] = ()) -> ValidationError:
    """For a validator to raise, so that each mistake is reported at its own line."""
    errors: list[Any] = [
        {"type": "value_error", "loc": path, "input": None, "ctx": {"error": ValueError(cause)}}
        for path, cause in causes.items()
    ]
    return ValidationError.from_exception_data("collection", [*errors, *others])


class Section(BaseModel):
    """A mapping in a file. It is immutable, and an unknown key is an error."""

    model_config = ConfigDict(
        defer_build=True,  # or each nested model is built twice, at every start of the command
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_means_unset(cls, data: object) -> object:
        """Commenting out a section's lines leaves its key behind, with no value."""
        if not isinstance(data, dict):
            return data
        known = {field.alias or name for name, field in cls.model_fields.items()}
        return {key: value for key, value in data.items() if value is not None or key not in known}


def one_of(choices: Collection[str]) -> BeforeValidator:
    """A case-blind choice, as in `Annotated[WhenFull, one_of(WhenFull)]`."""

    def validate(value: object) -> str:
        if not isinstance(value, str):
            raise ValueError(f"expected one of {', '.join(choices)}")
        return choose(value, map(str, choices))

    return BeforeValidator(validate)


def from_text(parse: Callable[[str], object]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


def parse_whole_number(value: str) -> int:
    number = parse_number(value, whole=True)
    if number != number.to_integral_value():
        raise ValueError(f"{value!r} is not a whole number")
    return int(number)


def _percentile(value: str) -> float:
    text = value.strip().lower()
    if text == "median":
        return 50.0
    parts = re.fullmatch(r"(?:p\s*)?([\d.,]+)\s*(%|th|st|nd|rd)?", text)
    if not parts:
        raise ValueError(f"{value!r} is not a percentile; write it as 95, p95 or 95%")
    # Nothing this small has thousands, so a comma is a decimal mark.
    number = parse_number(parts[1].replace(",", "."))
    if 0 < number <= 1 and parts[2] != "%":
        meant = f"{(number * 100).normalize():f}" if number < 1 else "99.9"
        raise ValueError(f"{value!r} is ambiguous; write {meant} for {meant}%, or {number}% if you mean that")
    if not 0 < number < 100:
        nines = re.fullmatch(r"99(\d+)", str(number))  # p999 is a common way to write 99.9
        raise ValueError(f"{value!r} must be above 0 and below 100, such as 99.{nines[1] if nines else 9}")
    return float(number)


def parse_boolean(value: str) -> bool:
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


Duration = Annotated[  # seconds, 0 or more
    float,
    Field(ge=0),
    from_text(parse_duration_s),
    PlainSerializer(format_duration, when_used="json"),
    WithJsonSchema({"title": "duration", "type": "string"}),
]
PositiveDuration = Annotated[Duration, AfterValidator(_positive)]
ByteSize = Annotated[  # bytes, 1 or more
    int,
    Field(gt=0),
    from_text(parse_size_bytes),
    PlainSerializer(format_size, when_used="json"),
    WithJsonSchema({"title": "size", "type": "string"}),
]
Percentile = Annotated[
    float,
    Field(gt=0, lt=100),
    from_text(_percentile),
    WithJsonSchema({"title": "percentile", "type": ["number", "string"]}),
]
Count = Annotated[int, Field(ge=1), from_text(parse_whole_number)]
Number = Annotated[float, from_text(lambda text: float(parse_number(text)))]
PositiveNumber = Annotated[float, Field(gt=0), from_text(lambda text: float(parse_number(text)))]
Boolean = Annotated[bool, from_text(parse_boolean)]
Name = Annotated[str, Field(max_length=200), AfterValidator(_name)]
# `[a, b]`, or just `a` or `a, b`
Words = Annotated[tuple[_T, ...], from_text(lambda text: list(filter(str.strip, text.split(","))))]
