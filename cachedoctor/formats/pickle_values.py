"""The values in a pickle, with an inert `Instance` for each object. No class is ever looked up."""

import struct
from collections.abc import Callable, Iterator
from typing import Any

from cachedoctor.formats.pickles import MAX_OPCODES, PickleError, TooManyOpcodes


class Instance:
    """What a pickle would build by calling `maker`, which is a dotted name or another instance."""

    __slots__ = ("arguments", "items", "maker", "state")

    def __init__(self, maker: object, arguments: object = ()) -> None:
        self.maker = maker
        self.arguments = arguments
        self.state: object = None
        self.items: list[object] = []

    @property
    def class_name(self) -> str:
        return self.maker.rpartition(".")[2] if isinstance(self.maker, str) else ""


def field(value: object, *names: str) -> Any:
    """Follow a chain of attribute names from a value. Return None where one is missing."""
    for name in names:
        state = value.state if isinstance(value, Instance) else value
        # A class with slots has a pair of tables.
        tables = state if isinstance(state, tuple) else (state,)
        value = next((t[name] for t in tables if isinstance(t, dict) and name in t), None)
    return value


def items(value: object) -> list[object]:
    """Return the items of a list or a tuple. Anything else has none."""
    return list(value) if isinstance(value, list | tuple) else []


def instances(value: object) -> Iterator[Instance]:
    """Yield each instance that can be reached from a value, once."""
    seen, waiting = set(), [value]
    while waiting:
        value = waiting.pop()
        if not isinstance(value, Instance | dict | list | tuple) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Instance):
            yield value
            waiting += [value.items, value.arguments, value.state]
        else:
            waiting += reversed(value.values() if isinstance(value, dict) else value)


class _Machine:
    """A stack machine for pickle protocols 2 to 5.

    Sets come out as lists, and a key that is no plain value as its id.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run(self) -> object:
        data = self.data
        for _ in range(MAX_OPCODES):
            code = data[self.position]
            self.position += 1
            if code == 0x2E:
                return self.stack.pop()
            _STEPS[code](self)
        raise TooManyOpcodes(f"has over {MAX_OPCODES:,} opcodes")

    def take(self, length: int) -> bytes:
        start = self.position
        self.position += length
        return self.data[start : self.position]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def line(self) -> str:
        return self.take(self.data.index(b"\n", self.position) + 1 - self.position)[:-1].decode()

    def pop(self, count: int) -> list[Any]:
        if count > len(self.stack):
            raise IndexError
        return self.pop_from(len(self.stack) - count)

    def pop_from(self, start: int) -> list[Any]:
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def marked(self) -> list[Any]:
        return self.pop_from(self.marks.pop())

    def extend(self, items: list[Any]) -> None:
        top = self.stack[-1]
        (top.items if isinstance(top, Instance) else top).extend(items)

    def update(self, items: list[Any]) -> None:
        top = self.stack[-1]
        if isinstance(top, Instance):
            top.items += items
            return
        for key, value in zip(items[::2], items[1::2], strict=True):
            # Hashing a tuple that is nested deeply enough would crash Python.
            top[key if isinstance(key, str | int | bytes) else id(key)] = value

    def build(self) -> None:
        state = self.stack.pop()
        self.stack[-1].state = state


_Step = Callable[[_Machine], object]


def _push(make: _Step) -> _Step:
    return lambda m: m.stack.append(make(m))


def _text(width: int) -> _Step:
    return lambda m: m.stack.append(m.take(m.number(width)).decode("utf-8", "surrogatepass"))


def _bytes(width: int) -> _Step:
    return lambda m: m.stack.append(m.take(m.number(width)))


def _integer(raw: bytes) -> int:
    return int.from_bytes(raw, "little", signed=True)


def _dotted(module: object, name: object) -> str:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise TypeError
    return f"{module[:200]}.{name[:200]}"


_BY_OPCODE: dict[bytes, _Step] = {
    b"\x80": lambda m: m.take(1),
    b"\x95": lambda m: m.take(8),
    b"(": lambda m: m.marks.append(len(m.stack)),
    b"0": lambda m: m.stack.pop(),
    b"1": _Machine.marked,
    b"2": _push(lambda m: m.stack[-1]),
    b"N": _push(lambda m: None),
    b"\x88": _push(lambda m: True),
    b"\x89": _push(lambda m: False),
    b"K": _push(lambda m: m.number(1)),
    b"M": _push(lambda m: m.number(2)),
    b"J": _push(lambda m: _integer(m.take(4))),
    b"\x8a": _push(lambda m: _integer(m.take(m.number(1)))),
    b"\x8b": _push(lambda m: _integer(m.take(m.number(4)))),
    b"G": _push(lambda m: struct.unpack(">d", m.take(8))[0]),
    b"\x8c": _text(1),
    b"X": _text(4),
    b"\x8d": _text(8),
    b"C": _bytes(1),
    b"B": _bytes(4),
    b"\x8e": _bytes(8),
    b"\x96": _bytes(8),
    b")": _push(lambda m: ()),
    b"\x85": _push(lambda m: tuple(m.pop(1))),
    b"\x86": _push(lambda m: tuple(m.pop(2))),
    b"\x87": _push(lambda m: tuple(m.pop(3))),
    b"t": _push(lambda m: tuple(m.marked())),
    b"]": _push(lambda m: []),
    b"\x8f": _push(lambda m: []),
    b"\x91": _push(_Machine.marked),
    b"}": _push(lambda m: {}),
    b"a": lambda m: m.extend(m.pop(1)),
    b"e": lambda m: m.extend(m.marked()),
    b"\x90": lambda m: m.extend(m.marked()),
    b"s": lambda m: m.update(m.pop(2)),
    b"u": lambda m: m.update(m.marked()),
    b"\x94": lambda m: m.memo.__setitem__(len(m.memo), m.stack[-1]),
    b"q": lambda m: m.memo.__setitem__(m.number(1), m.stack[-1]),
    b"r": lambda m: m.memo.__setitem__(m.number(4), m.stack[-1]),
    b"h": _push(lambda m: m.memo[m.number(1)]),
    b"j": _push(lambda m: m.memo[m.number(4)]),
    b"c": _push(lambda m: _dotted(m.line(), m.line())),
    b"\x93": _push(lambda m: _dotted(*m.pop(2))),
    b"R": _push(lambda m: Instance(*m.pop(2))),
    b"\x81": _push(lambda m: Instance(*m.pop(2))),
    b"\x92": _push(lambda m: Instance(*m.pop(3)[:2])),
    b"Q": _push(lambda m: Instance("persistent", m.stack.pop())),
    b"b": _Machine.build,
}
_STEPS = {opcode[0]: step for opcode, step in _BY_OPCODE.items()}


def values(data: bytes) -> object:
    """Return the value that a pickle holds, with an `Instance` for each object.

    Raises PickleError.
    """
    machine = _Machine(data)
    try:
        return machine.run()
    except PickleError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, struct.error):
        problem = "is cut short" if machine.position >= len(data) else "is damaged"
        raise PickleError(problem) from None
