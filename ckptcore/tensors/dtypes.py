"""Element types, and what each container calls them."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True, eq=False)
class DType:
    name: str  # as in `torch.<name>`
    size: int
    code: str | None  # in a safetensors header
    storage: str | None = None  # torch's typed storage class; newer types have none

    @property
    def floating(self) -> bool:
        """Whether an element is one floating number."""
        return "float" in self.name and self is not F4_PAIR

    @cached_property
    def carrier(self) -> str:
        """The numpy type that moves these elements without interpreting them."""
        return "<c16" if self.size == 16 else f"<u{self.size}"

    def __str__(self) -> str:
        return self.name


F64 = DType("float64", 8, "F64", "DoubleStorage")
F32 = DType("float32", 4, "F32", "FloatStorage")
F16 = DType("float16", 2, "F16", "HalfStorage")
BF16 = DType("bfloat16", 2, "BF16", "BFloat16Storage")
U8 = DType("uint8", 1, "U8", "ByteStorage")
E4M3 = DType("float8_e4m3fn", 1, "F8_E4M3")
E8M0 = DType("float8_e8m0fnu", 1, "F8_E8M0")
I32 = DType("int32", 4, "I32", "IntStorage")
I64 = DType("int64", 8, "I64", "LongStorage")
F4_PAIR = DType("float4_e2m1fn_x2", 1, "F4")

_ALL = (
    F64,
    F32,
    F16,
    BF16,
    U8,
    E4M3,
    E8M0,
    F4_PAIR,
    DType("float8_e5m2", 1, "F8_E5M2"),
    DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ"),
    DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ"),
    I64,
    I32,
    DType("int16", 2, "I16", "ShortStorage"),
    DType("int8", 1, "I8", "CharStorage"),
    DType("uint64", 8, "U64"),
    DType("uint32", 4, "U32"),
    DType("uint16", 2, "U16"),
    DType("bool", 1, "BOOL", "BoolStorage"),
    DType("complex64", 8, "C64", "ComplexFloatStorage"),
    DType("complex128", 16, None, "ComplexDoubleStorage"),
)
BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_CODE = {dtype.code: dtype for dtype in _ALL if dtype.code}
BY_STORAGE = {dtype.storage: dtype for dtype in _ALL if dtype.storage}
BY_OPTION = {"bf16": BF16, "fp16": F16, "fp32": F32}
