"""From a caller's Python values to the JSON that a call carries, so that the tool reads the same values back."""

import json
from collections.abc import ItemsView, Iterator, KeysView, Sequence, ValuesView
from decimal import Decimal
from fractions import Fraction
from typing import Any

import pydantic

from safegym.tools.json_schema import Schema
from safegym.tools.lazy_values import settled
from safegym.tools.view import View


class _SentView(View):
    """The form in which a call would carry a value."""

    def _number(self, number: Decimal | Fraction) -> Any:
        return str(number)

    def _computed(self, model: pydantic.BaseModel) -> dict[str, Any]:
        return {}

    def _show(self, value: Any, schemas: Sequence[Schema]) -> Any:
        if isinstance(value, bytes | bytearray):
            return value.decode()  # Bytes that are no text are refused, since escapes would change them.
        if isinstance(value, Iterator | KeysView | ValuesView | ItemsView | range):
            value = list(value)
        return super()._show(value, schemas)


def as_sent(value: Any) -> Any:
    """Return the JSON value that stands for a caller's Python value. A secret stays what it is."""
    sent = _SentView({"type": "any"}).of(settled(value))
    if isinstance(value, pydantic.BaseModel) and not _rebuilds(value, sent):
        # A field such as Base64Str holds something else than what it is made from.
        dumped = value.model_dump(mode="json", by_alias=True, round_trip=True, warnings=False)
        return dumped if _rebuilds(value, dumped) else sent
    return sent


def _rebuilds(model: pydantic.BaseModel, sent: Any) -> bool:
    try:
        return settled(model.model_validate_json(json.dumps(sent))).__dict__ == model.__dict__
    except pydantic.ValidationError:
        return False


#: Writes a call whose arguments may hold dates, decimals, models and the like.
sent_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=as_sent).encode
