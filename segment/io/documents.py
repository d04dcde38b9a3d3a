"""Typed, versioned JSON documents: results, cohort records, models, norms and analyses.

A document is plain data, so reading one executes nothing. Its content is a `msgspec.Struct`, in
which `msgspec.field(name=...)` fixes a stored key independently of the field's name. Dataclasses,
TypedDicts and numpy arrays may be nested in it.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import inspect

from segment.errors import InputError
from segment.io.atomic import write_text
from segment.version import __version__

type JsonObject = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class DocumentFormat[T]:
    """One kind of stored document, with the migrations from its earlier format versions.

    Parameters
    ----------
    kind
        Stored as `"format": "segment-<kind>"`.
    content_type
        The type of the content.
    remedy
        The last sentence of every error message.
    migrations
        For each earlier version n, from 1 up, a function from the JSON object of version n to
        that of version n + 1. The current version is one more than their count.
    allow_nan
        Whether `null` is read as NaN in floats and arrays. Otherwise it is an error there. NaN
        and infinity are always written as `null`.
    version_1_key
        For a kind whose version 1 had no `format` key: a key that identifies such a document.
    indented_keys
        Keys whose values are written over several lines. Every other key takes one line.
    """

    kind: str
    content_type: type[T]
    remedy: str
    migrations: Mapping[int, Callable[[JsonObject], JsonObject]] = field(default_factory=dict)
    allow_nan: bool = False
    version_1_key: str | None = None
    indented_keys: tuple[str, ...] = ()

    @property
    def version(self) -> int:
        """The format version that is written."""
        return len(self.migrations) + 1

    def encode(self, content: T) -> str:
        """Return the text of the document, which is strict JSON."""
        document = {
            "format": f"segment-{self.kind}",
            "format_version": self.version,
            "version": __version__,
            **to_json_value(content),
        }
        entries = (
            f'"{key}": '
            + json.dumps(value, ensure_ascii=False, indent=2 if key in self.indented_keys else None)
            for key, value in document.items()
        )
        return "{\n  " + ",\n".join(entries).replace("\n", "\n  ") + "\n}\n"

    def write(self, path: str | Path, content: T) -> None:
        """Write the document to `path` atomically."""
        write_text(path, self.encode(content))

    def read(self, path: str | Path, validate: Callable[[T], object] | None = None) -> T:
        """Read a document of the current or any earlier format version.

        Parameters
        ----------
        path
            The JSON file.
        validate
            Called with the content. It raises ValueError, TypeError or LookupError if the fields
            are inconsistent with each other.

        Raises
        ------
        InputError
            If the file is unreadable, of another kind, of a newer version or damaged.
        """
        document = read_json(Path(path), self.remedy)
        if "format" not in document and self.version_1_key in document:
            document = {"format": f"segment-{self.kind}", "format_version": 1, **document}
        if document.get("format") != f"segment-{self.kind}":
            raise InputError(f"{path} is not a {self.kind} file. {self.remedy}")
        version = document.get("format_version")
        if type(version) is not int or not 1 <= version <= self.version:
            raise InputError(
                f"{path} has format version {version!r}, and this release reads up to version "
                f"{self.version}. Upgrade segment if the file is newer. {self.remedy}"
            )
        try:
            for earlier_version in range(version, self.version):
                document = self.migrations[earlier_version](document)
            if self.allow_nan:
                document = _restore_nan(document, inspect.type_info(self.content_type))
            content = msgspec.convert(document, self.content_type, dec_hook=self._decode_array)
            if validate:
                validate(content)
        except (msgspec.MsgspecError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{path} is damaged ({type(error).__name__}: {error}). {self.remedy}"
            ) from error
        return content

    def _decode_array(self, _: object, value: object) -> np.ndarray:
        array = np.array(value)
        if array.dtype == object:
            array = array.astype(float)  # None becomes NaN
        if array.dtype.kind not in "bif" or not (self.allow_nan or np.isfinite(array).all()):
            raise ValueError("Expected an array of finite numbers")
        return array


def read_json(path: Path, remedy: str = "Correct or replace the file.") -> JsonObject:
    """Read the object in a JSON file, in any Unicode encoding; `remedy` ends error messages."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON, or is truncated: {error}. {remedy}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object, {{...}}. {remedy}")
    return content


def to_json_value(value: object) -> Any:
    """Convert structs, dataclasses and arrays to JSON's types, with None for NaN and infinity.

    >>> to_json_value({"ml": np.array([1.5, np.nan])})
    {'ml': [1.5, None]}
    """
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_encode_array))


def _encode_array(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise NotImplementedError(f"{type(value).__name__} cannot be stored as JSON")


def _restore_nan(value: Any, expected: inspect.Type) -> Any:
    """Replace None by NaN wherever `expected` has a float that is not optional."""
    match expected, value:
        case inspect.FloatType(), None:
            return math.nan
        case inspect.UnionType(types=types), list() | dict():
            for member_type in types:
                value = _restore_nan(value, member_type)
        case inspect.CollectionType(item_type=item_type), list():
            return [_restore_nan(item, item_type) for item in value]
        case inspect.TupleType(item_types=types), list() if len(types) == len(value):
            return list(map(_restore_nan, value, types, strict=True))
        case inspect.DictType(value_type=value_type), dict():
            return {key: _restore_nan(item, value_type) for key, item in value.items()}
        case _, dict():
            fields = {f.encode_name: f.type for f in getattr(expected, "fields", ())}
            return value | {k: _restore_nan(value[k], t) for k, t in fields.items() if k in value}
    return value
