"""Reading and writing the few parts of an `.onnx` file that concern a contract.

The file is one protobuf message, whose fields are numbered in ONNX's `onnx.proto`. The `onnx`
library parses all of it, weights included, so the fields are walked here and the rest is skipped.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import IO, NamedTuple

from exportkit._contract.deployed.ports import Port
from exportkit._contract.json.write import MAX_BYTES
from exportkit._errors import FormatError

CONTRACT_KEY = "exportkit.contract"
"""The key in the model's `metadata_props`."""

ONNX_DTYPES = {
    1: ("float", "float32"),
    2: ("uint8", "uint8"),
    3: ("int8", "int8"),
    4: ("uint16", "uint16"),
    5: ("int16", "int16"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    9: ("bool", "bool"),
    10: ("float16", "float16"),
    11: ("double", "float64"),
    12: ("uint32", "uint32"),
    13: ("uint64", "uint64"),
    16: ("bfloat16", "bfloat16"),
}
"""ONNX's number for a dtype, with its own name for it and torch's."""

_GRAPH, _METADATA = 7, 14  # The fields of a model.
_WEIGHT, _INPUT, _OUTPUT = 5, 11, 12  # The fields of a graph.
_WEIGHT_NAME = 8
_MAX_FILE_BYTES = 2**31 - 1
_MAX_FIELDS = 2**20
_CHUNK = 2**20


class _Field(NamedTuple):
    """A field that lies at `start:end` in the file.

    A text or a message has its content at `content:end`. An integer has its `value`.
    """

    number: int
    value: int
    start: int
    content: int
    end: int


class OnnxFile:
    """An open `.onnx` file. Every method raises `FormatError` if it is damaged."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._model = _Field(0, 0, 0, 0, file.seek(0, os.SEEK_END))
        if (graph := self._field(self._model, _GRAPH)) is None:
            raise _damaged()
        self._graph = graph

    def contract(self) -> bytes | None:
        entries = self._contracts()
        return self._bytes(self._field(entries[-1], 2)) if entries else None

    def ports(self) -> tuple[list[Port], list[Port]]:
        """The inputs and the outputs. An input that has a stored value needs no other."""
        fields = [x for x in self._fields(self._graph) if x.number in (_WEIGHT, _INPUT, _OUTPUT)]
        stored = {self._text(x, _WEIGHT_NAME) for x in fields if x.number == _WEIGHT}
        inputs, outputs = (
            [self._port(x) for x in fields if x.number == n] for n in (_INPUT, _OUTPUT)
        )
        return [port for port in inputs if port.name not in stored], outputs

    def copy_with(self, contract: bytes, out: IO[bytes]) -> None:
        """Write the model with this contract in place of any other."""
        position = 0
        for start, end in [*((x.start, x.end) for x in self._contracts()), (self._model.end, 0)]:
            self._file.seek(position)
            for done in range(position, start, _CHUNK):
                out.write(self._file.read(min(_CHUNK, start - done)))
            position = end
        out.write(_encoded(_METADATA, _encoded(1, CONTRACT_KEY.encode()) + _encoded(2, contract)))
        if out.tell() > _MAX_FILE_BYTES:
            raise FormatError("it would pass ONNX's limit of 2 GiB; save it with external data")

    def _contracts(self) -> list[_Field]:
        entries = [field for field in self._fields(self._model) if field.number == _METADATA]
        return [entry for entry in entries if self._text(entry, 1) == CONTRACT_KEY]

    def _port(self, info: _Field) -> Port:
        tensor = self._field(self._field(info, 2), 1)
        dtype, shape = self._field(tensor, 1), self._field(tensor, 2)
        name = ONNX_DTYPES.get(dtype.value if dtype else 0, ("", "other"))[1]
        sizes = None if shape is None else tuple(map(self._size, self._fields(shape)))
        return Port(self._text(info, 1), name, sizes)

    def _size(self, dim: _Field) -> int | str | None:
        fixed = self._field(dim, 1)
        return fixed.value if fixed and fixed.value < 2**63 else self._text(dim, 2) or None

    def _text(self, message: _Field, number: int) -> str:
        return self._bytes(self._field(message, number)).decode(errors="replace")

    def _bytes(self, field: _Field | None) -> bytes:
        if field is None:
            return b""
        self._file.seek(field.content)
        return self._file.read(min(field.end - field.content, MAX_BYTES + 1))

    def _field(self, message: _Field | None, number: int) -> _Field | None:
        fields = self._fields(message) if message else ()
        return next((field for field in fields if field.number == number), None)

    def _fields(self, message: _Field) -> Iterator[_Field]:
        position, count = message.content, itertools.count(1)
        while position < message.end:
            if next(count) > _MAX_FIELDS:
                raise FormatError(f"it has a list of more than {_MAX_FIELDS:,} items, the limit")
            self._file.seek(position)
            number, kind = divmod(self._varint(), 8)
            value = self._varint() if kind in (0, 2) else 0
            after = self._file.tell()
            # By wire type: a varint, 8 bytes, a length with that many bytes, and 4 bytes.
            length = {0: 0, 1: 8, 2: value, 5: 4}.get(kind)
            # No field has the number 0, but an unfinished download may end in zeros.
            if number == 0 or length is None or (end := after + length) > message.end:
                raise _damaged()
            yield _Field(number, value, position, after if kind == 2 else end, end)
            position = end

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                break
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise _damaged()


def _encoded(number: int, content: bytes) -> bytes:
    length, head = len(content), bytearray([number * 8 + 2])
    while length >= 0x80:
        length, low = divmod(length, 0x80)
        head.append(low | 0x80)
    return bytes([*head, length]) + content


def _damaged() -> FormatError:
    return FormatError("it starts as an ONNX model does, but is damaged or cut short")
