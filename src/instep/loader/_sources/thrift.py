"""Thrift's compact protocol, as far as Parquet's page headers and footers use it.

pyarrow keeps its own parser to itself. A struct is a dict by field number.
"""

from typing import Any

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(1, 13)


class Cursor:
    """Reads values from bytes. IndexError means that the bytes end too soon."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data, self.at = data, at

    def struct(self) -> dict[int, Any]:
        fields: dict[int, Any] = {}
        number = 0
        while head := self.byte():
            number = number + (head >> 4) if head >> 4 else self.value(I16)
            kind = head & 15
            fields[number] = kind == TRUE if kind <= FALSE else self.value(kind)
        return fields

    def value(self, kind: int) -> Any:
        if I16 <= kind <= I64:
            zigzag = self.varint()
            return (zigzag >> 1) ^ -(zigzag & 1)
        if kind == STRUCT:
            return self.struct()
        if kind in (BINARY, DOUBLE):
            size = self.varint() if kind == BINARY else 8
            self.at += size
            if self.at > len(self.data):
                raise IndexError("the data end inside a string")
            return self.data[self.at - size : self.at]
        if kind in (LIST, SET):
            count, item = self.list_head()
            return [self.value(item) for _ in range(count)]
        if TRUE <= kind <= BYTE:
            return self.byte()
        raise ValueError(f"Thrift type {kind} has no place in Parquet")

    def list_head(self) -> tuple[int, int]:
        """The number and the type of a list's items."""
        head = self.byte()
        return head >> 4 if head >> 4 < 15 else self.varint(), head & 15

    def byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.data[self.at]
            self.at += 1
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("a Thrift integer is longer than 64 bits")


def struct(*fields: tuple[int, int, Any]) -> bytes:
    """Encode (number, type, value) fields, whose numbers ascend by 15 at most.

    A struct value is already encoded, and a list value is (item type, items).
    """
    out = bytearray()
    last = 0
    for number, kind, value in fields:
        out.append((number - last) << 4 | kind)
        out += _encode(kind, value)
        last = number
    return bytes(out) + b"\0"


def _encode(kind: int, value: Any) -> bytes:
    if kind in (I32, I64):
        return _varint((value << 1) ^ (value >> 63))
    if kind == BINARY:
        return _varint(len(value)) + value
    if kind == LIST:
        item, items = value
        head = (
            bytes([len(items) << 4 | item]) if len(items) < 15 else bytes([240 | item]) + _varint(len(items))
        )
        return head + b"".join([_encode(item, each) for each in items])
    return value if kind == STRUCT else b""


def _varint(value: int) -> bytes:
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    out.append(value)
    return bytes(out)
