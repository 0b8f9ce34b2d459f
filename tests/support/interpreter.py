"""Takes repeated work out of Triton's interpreter. Nothing here changes what a kernel computes."""

import os
from pathlib import Path
from types import SimpleNamespace


def interpret_in_children(monkeypatch, folder, also=""):
    """Python imports `sitecustomize` from the module path, which a child gets in one of two ways."""
    (folder / "sitecustomize.py").write_text(f"import {__name__}; {__name__}.speed_up()\n{also}\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{Path(__file__).parents[2]}", prepend=os.pathsep)
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def speed_up():
    from triton.runtime import interpreter  # as it defines a kernel, Triton reads TRITON_INTERPRET

    # It tests each integer sum and product for overflow, and outside its debug mode it ignores the result.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    _patch_once(interpreter)
    _describe_each_type_once(interpreter, interpreter.tl)
    _match_each_pair_once(interpreter.interpreter_semantic, interpreter.tl)


def _patch_once(interpreter):
    """The interpreter patches Triton's modules at each launch and each call of a helper, and undoes it.

    A process that interprets never compiles, so the patches can stay.
    """
    patch, patched, kept = interpreter._patch_lang, set(), SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return kept

    interpreter._patch_lang = patch_once


def _describe_each_type_once(interpreter, tl):
    """Each operation builds and checks several types, which never change. A type's name says all about it."""
    init_block, init_tensor, np_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, np_dtypes = {}, {}, {}

    def block(self, element_ty, shape):
        if (key := (element_ty.name, *shape)) not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def known_np_dtype(type):
        if type.name not in np_dtypes:
            np_dtypes[type.name] = np_dtype(type)
        return np_dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, known_np_dtype


def _match_each_pair_once(semantic, tl):
    """Each binary operation works out its operands' common type and shape, or refuses them.

    The answer depends only on a tensor's type and on a number's value.
    """
    match, builder, known = semantic.binary_op_type_checking_impl, semantic.builder, {}

    def describe(operand):
        return operand.type.name if isinstance(operand, tl.tensor) else (type(operand), repr(operand))

    def convert(operand, wanted):
        if not isinstance(operand, tl.tensor):
            operand = semantic.scalar_constant(operand, wanted.scalar)
        elif operand.dtype.name != wanted.scalar.name:
            operand = semantic.cast(operand, wanted.scalar)
        if operand.type.name == wanted.name:
            return operand
        if operand.type.is_block():
            return tl.tensor(builder.create_broadcast(operand.handle, wanted.shape), wanted)
        return tl.tensor(builder.create_splat(wanted, operand.handle), wanted)

    def match_once(left, right, *flags):
        if types := known.get(key := (describe(left), describe(right), *flags)):
            return convert(left, types[0]), convert(right, types[1])
        left, right = match(left, right, *flags)
        known[key] = left.type, right.type
        return left, right

    semantic.binary_op_type_checking_impl = match_once
