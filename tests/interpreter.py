"""Changes to Triton's interpreter, in which the kernels run where there is no GPU."""

import dataclasses

from triton.language import int1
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
