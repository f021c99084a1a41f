"""Records and pointers that Python and compiled code share.

A kernel receives one address in place of dozens of arrays, and its loops do no reference counting. Nothing here checks
bounds, even under NUMBA_BOUNDSCHECK.
"""

import ctypes
import typing
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

Floats = Annotated[Any, types.CPointer(types.float64), np.float64]
Ints = Annotated[Any, types.CPointer(types.int64), np.int64]
Bytes = Annotated[Any, types.CPointer(types.uint8), np.uint8]
Address = Annotated[Any, types.int64]  # of a record or a callback


class _RecordType(types.Record):
    """Numba's record, whose fields may here be pointers, for which NumPy has no type."""

    @property
    def dtype(self) -> np.dtype:
        return np.dtype((np.void, self.size))


register_model(_RecordType)(models.RecordModel)


class Record:
    """A C structure, declared by annotations. It keeps the arrays and records that it points to alive.

    A field that is annotated with another record's class embeds that structure. Assigning a record to it moves the
    record there, so that Python and compiled code see the same memory.
    """

    _structure: Any  # the ctypes class
    _type: Any  # Numba's type
    _dtypes: Any  # of each pointer field's elements
    _embedded: Any  # the names of the embedded fields

    def __init_subclass__(cls) -> None:
        hints = typing.get_type_hints(cls, include_extras=True)
        hints = {name: hint for name, hint in hints.items() if name not in Record.__annotations__}
        field_types = {name: _get_field_types(hint) for name, hint in hints.items()}
        fields = [(name, c_type) for name, (c_type, _) in field_types.items()]
        cls._structure = type(cls.__name__, (ctypes.Structure,), {"_fields_": fields})
        members: list[Any] = [
            (name, {"type": numba_type, "offset": getattr(cls._structure, name).offset})
            for name, (_, numba_type) in field_types.items()
        ]
        cls._type = _RecordType(members, ctypes.sizeof(cls._structure), aligned=True)
        cls._dtypes = {name: hint.__metadata__[1] for name, hint in hints.items() if hint in (Floats, Ints, Bytes)}
        cls._embedded = {name for name, (_, numba_type) in field_types.items() if isinstance(numba_type, _RecordType)}

    def __init__(self, **values: Any) -> None:
        self._bind(self._structure())
        for name, value in values.items():
            setattr(self, name, value)

    def _bind(self, fields: ctypes.Structure) -> None:
        self.__dict__.update(_fields=fields, address=ctypes.addressof(fields))
        for name in self._embedded:
            if name in self.__dict__:
                self.__dict__[name]._bind(getattr(fields, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self.__dict__[name] = value = np.ascontiguousarray(value, self._dtypes[name])
            setattr(self._fields, name, value.ctypes.data)
        elif not isinstance(value, Record):
            setattr(self._fields, name, value or 0)
        elif name in self._embedded:
            self.__dict__[name] = value
            setattr(self._fields, name, value._fields)
            value._bind(getattr(self._fields, name))
        else:
            self.__dict__[name] = value
            setattr(self._fields, name, value.address)

    def allocate_fields(self, **sizes: int) -> None:
        """Point each named field to that many uninitialised floats."""
        self.keep_alive(buffer := allocate_aligned(sum(sizes.values())))
        address = buffer.ctypes.data
        for name, size in sizes.items():
            setattr(self._fields, name, address)
            address += 8 * size

    def keep_alive(self, owner: object) -> None:
        """Keep a reference to `owner`, whose memory a field points into."""
        self.__dict__.setdefault("_owners", []).append(owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fields, name)


def _get_field_types(hint: Any) -> tuple[Any, types.Type]:
    """Return the ctypes type and the Numba type of a field with this annotation."""
    if hint is float:
        return ctypes.c_double, types.float64
    if hint is int:
        return ctypes.c_int64, types.int64
    if isinstance(hint, type) and issubclass(hint, Record):
        return hint._structure, hint._type
    return ctypes.c_int64, hint.__metadata__[0]


def build_record_cast(record: type[Record]) -> Any:
    """Return the compiled function that casts an address to `record`."""
    return _build_cast(record._type)


def _build_cast(result: types.Type) -> Any:
    @intrinsic
    def cast(_: Any, address: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(result))

        return result(types.int64), lower

    return cast


as_floats: Any = _build_cast(types.CPointer(types.float64))


def emit_element_pointer(context: Any, builder: Any, value_type: types.Type, value: Any, index: Any) -> Any:
    """Return the LLVM pointer to an element of a pointer or, in flat order, of a C array."""
    if isinstance(value_type, types.Array):
        value = context.make_array(value_type)(context, builder, value).data
    return builder.gep(value, [index])


@intrinsic
def _get_pointer(_: Any, data: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_element_pointer(context, builder, data, *args)

    return types.CPointer(data.dtype)(data, types.int64), lower


@intrinsic
def _get_address(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, args: builder.ptrtoint(args[0], ir.IntType(64))


@intrinsic(prefer_literal=True)
def _allocate_on_stack(_: Any, size: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(size, types.IntegerLiteral):
            pointer = cgutils.alloca_once(builder, ir.DoubleType(), size=size.literal_value)
        else:
            pointer = builder.alloca(ir.DoubleType(), size=args[0])
        pointer.align = 64
        return pointer

    return types.CPointer(types.float64)(size), lower


@intrinsic
def _call_address(_: Any, address: Any, arguments: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        value_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], value_type.as_pointer()), values)

    return types.void(types.int64, arguments), lower


# get_pointer(data, i) points to data[i]. Numba frees an array after its last use, and a pointer does not count as one:
# point only into an array that is an argument, or is read again later.
get_pointer: Any = _get_pointer
get_address: Any = _get_address  # of a pointer or a record; 0 for a field that was left unset
allocate_on_stack: Any = _allocate_on_stack  # allocate_on_stack(n): n floats, valid until the function returns
call_address: Any = _call_address  # call_address(address, arguments) runs a callback


def allocate_aligned(size: int) -> np.ndarray:
    """Return uninitialised floats that start on a 64-byte cache line, so that no vector straddles two."""
    buffer = np.empty(size + 8)
    start = -buffer.ctypes.data // 8 % 8
    return buffer[start : start + size]
