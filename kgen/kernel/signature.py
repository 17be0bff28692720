"""The C types of a template's tensors, and the assertions that its kernel takes what the call passes."""

from collections.abc import Sequence

from kgen.ops import Operand

C_TYPES = {
    "float32": "float",
    "float64": "double",
    "float16": "kgen::half",
    "bfloat16": "kgen::bfloat16",
    "bool": "bool",
    "uint8": "unsigned char",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
}
# A template that includes one of the toolkit's headers gets its type instead.
TOOLKIT_TYPES = {"float16": ("cuda_fp16.h", "__half"), "bfloat16": ("cuda_bf16.h", "__nv_bfloat16")}


def signature_checks(operands: Sequence[Operand], has_scratch: bool, args: Sequence[int | float]) -> str:
    """CUDA that follows the template. A mismatch would otherwise pass garbage, or fault far from its cause."""
    parameters = [
        (f"a pointer to {each.dtype} for {each.name}", f"points_to<{C_TYPES[each.dtype]}>") for each in operands
    ]
    parameters += [("a pointer for the scratch memory", "points_to<char>")] * has_scratch
    for index, value in enumerate(args):
        c_type, test = ("long long", "is_long") if isinstance(value, int) else ("float", "is_float")
        parameters.append((f"a {c_type} for args[{index}]", test))
    count, listed = len(parameters), ", ".join(text for text, _ in parameters)
    lines = [
        '#line 1 "signature"',
        '#include "kernel/signature.cuh"',
        "using KgenSignature = kgen::Signature<decltype(kernel)>;",
        _assertion(f"KgenSignature::count == {count}", f"it must take {count} arguments: {listed}"),
    ]
    for index, (text, test) in enumerate(parameters):
        holds = f"KgenSignature::count != {count} || KgenSignature::Parameter<{index}>::{test}"
        lines.append(_assertion(holds, f"argument {index + 1} of {count} must be {text}"))
    return "\n".join(lines) + "\n"


def _assertion(condition: str, message: str) -> str:
    return f'static_assert({condition}, "the kernel\'s signature does not match the call: {message}");'
