"""Changes to Triton's interpreter, in which the kernels run where there is no GPU."""

import dataclasses
import functools
import inspect

import numpy
import torch
from triton.language import bfloat16, block_type, float8e4nv, float32, int1, tensor
from triton.language.core import is_builtin
from triton.runtime import interpreter


def type_comparisons_as_booleans():
    """It types a comparison as its operands, and 3.9's then refuses the masks made of scalar ones."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed_by_its_result(*arguments):
        result = binary_op(*arguments)
        if result.data.dtype == bool:
            result.dtype = int1
        return result

    interpreter.InterpreterBuilder.binary_op = typed_by_its_result


def compute_in_bfloat16():
    """It holds bfloat16 as integers, multiplies those, and truncates when it converts. This rounds as a GPU does."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    binary_op, cast, dot = builder.binary_op, builder.cast_impl, builder.create_dot

    def wide(x):
        return handle((x.data.astype(numpy.uint32) << 16).view(numpy.float32), float32) if x.dtype == bfloat16 else x

    def narrow(values, dtype=bfloat16):
        if dtype != bfloat16:
            return values
        return handle(torch.from_numpy(values.data.copy()).bfloat16().view(torch.uint16).numpy(), bfloat16)

    def rounded_op(self, lhs, rhs, op):
        result = binary_op(self, wide(lhs), wide(rhs), op)
        return result if result.dtype == int1 else narrow(result, lhs.dtype)

    builder.binary_op = rounded_op
    builder.cast_impl = lambda self, x, to: narrow(wide(x)) if to.scalar == bfloat16 else cast(self, wide(x), to)
    builder.create_dot = lambda self, a, b, *others: dot(self, wide(a), wide(b), *others)
    builder.get_bf16 = lambda self, value: narrow(self.get_fp32(value))


def convert_float8_exactly():
    """Its own conversion to e4m3 does not round to even, and is slow. This does what a GPU's instruction does."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, convert, dot = builder.cast_impl, builder.create_fp_to_fp, builder.create_dot

    def wide(x):
        if x.dtype != float8e4nv:
            return x
        return handle(torch.from_numpy(x.data.copy()).view(torch.float8_e4m3fn).float().numpy(), float32)

    def converted(self, x, to, rounding=None):
        if to.scalar != float8e4nv:
            return cast(self, wide(x), to) if x.dtype == float8e4nv else convert(self, x, to, rounding)
        values = torch.from_numpy(cast(self, x, float32).data.copy()).clamp(-448, 448)
        return handle(values.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), float8e4nv)

    builder.create_fp_to_fp = converted
    builder.create_dot = lambda self, a, b, *others: dot(self, wide(a), wide(b), *others)


def skip_idle_work():
    """Halves its time. It patches the language again at every call of a device function, where once in a launch for
    each module will do, and it computes overflow conditions that only its debug mode reads."""
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    def launch_unpatched(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_unpatched
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def remember_types():
    """For every value it works out the shape, the checks and the NumPy dtype that follow from the type alone."""
    new_block, new_tensor, numpy_dtype = block_type.__init__, tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, dtypes = {}, {}, {}

    def block_like_the_first(self, element_ty, shape):
        if (key := (element_ty.name, type(shape), *shape)) not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor_like_the_first(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, handle, type)
            tensors[type.name] = {**vars(self), "handle": None}
        vars(self).update(tensors[type.name], handle=handle)

    def known_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    block_type.__init__, tensor.__init__ = block_like_the_first, tensor_like_the_first
    interpreter._get_np_dtype = known_dtype


def remember_builtins():
    """At every launch it searches all members of the language's modules and classes for those to patch."""
    names = functools.cache(lambda owner: [name for name, _ in inspect.getmembers(owner, is_builtin)])

    def patch_builtins(owner, *arguments):
        for name in names(owner):
            if is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, *arguments)

    interpreter._patch_builtin = patch_builtins
