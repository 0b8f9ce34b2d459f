"""The `sitecustomize` of the processes that the tests start, unless a test gives them another path.

At each import, transformers reads the source of all its models to list their names, which takes half a
second. Here the first process stores the list beside this file, and the others read it from there.
"""

import sys
from importlib.machinery import PathFinder


def _stored(list_names):
    import contextlib
    import hashlib
    import os
    import pickle
    from pathlib import Path

    def stored(*arguments, **options):
        path = Path(__file__).with_name(hashlib.sha256(repr((arguments, options)).encode()).hexdigest())
        with contextlib.suppress(OSError):
            return pickle.loads(path.read_bytes())
        names, draft = list_names(*arguments, **options), path.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):  # a sandbox may not write
            draft.write_bytes(pickle.dumps(names))
            draft.replace(path)
        return names

    return stored


class _Finder:
    def find_spec(self, name, path, target=None):
        if name != "transformers.utils.import_utils":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            module.define_import_structure = _stored(module.define_import_structure)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _Finder())
