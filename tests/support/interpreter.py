"""Takes repeated work out of Triton's interpreter. Nothing here changes what a kernel computes."""

import os
from pathlib import Path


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
    _patch_once_a_launch(interpreter)
    _describe_each_type_once(interpreter, interpreter.tl)


def _patch_once_a_launch(interpreter):
    """The interpreter patches Triton's modules at each call of a helper."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(self, *arguments, **options):
        patched.clear()
        launch(self, *arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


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
