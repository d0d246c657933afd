"""What the reader and the writer both know about the header of a safetensors file."""

SHARDKEEP_KEY = "shardkeep"
"""The header's metadata holds only strings. The one at this key is JSON: our metadata and ties."""
PACKED = "float4_e2m1fn_x2"
"""A shape in torch counts pairs of these elements, and one in safetensors counts single ones."""
DTYPE_CODES = {
    "bool": "BOOL", "uint8": "U8", "int8": "I8", "uint16": "U16", "int16": "I16", "uint32": "U32",
    "int32": "I32", "uint64": "U64", "int64": "I64", "float16": "F16", "bfloat16": "BF16",
    "float32": "F32", "float64": "F64", "complex64": "C64", "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2": "F8_E5M2", "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0", PACKED: "F4",
}  # fmt: skip
