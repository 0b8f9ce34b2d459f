"""What every family must bring: a forward file that takes the tensors of its spec, and a tiny model."""

import sys

import pytest

from ninelives.gpu.worker.loading import load_model
from ninelives.kernels import open_kernels
from ninelives.models.manifest import manifest
from ninelives.models.reading import native_families
from ninelives.models.registry import families
from ninelives.weights.checkpoint import Checkpoint
from tests.gpu.worker.driving import worker_spec
from tests.models.test_parity import TINY
from tests.support.tiny import write_tiny
from tests.support.tiny_vision import write_tiny_vision


@pytest.mark.parametrize("family", sorted(set(native_families().values())))
def test_a_family_s_spec_its_forward_file_and_its_tiny_agree_on_the_tensors(tmp_path, family):
    if family in TINY:  # so it is also compared with transformers, as are the vision models
        kind, settings = TINY[family]
        write_tiny(tmp_path, kind, **settings)
    else:
        write_tiny_vision(tmp_path, family)
    spec = worker_spec(tmp_path, "reference", load_format="dummy")
    model = load_model(spec, open_kernels("reference"), lambda done, total: None, sys.maxsize)
    assert type(model).__module__ == f"ninelives.models.{family}.forward"
    tiny = Checkpoint.open(tmp_path)
    for tensor in manifest(spec.model):
        for name in tensor.names():
            tiny.take(name, *tensor.shape)
    tiny.check_all_taken()


def test_no_architecture_has_two_families():
    names = [name for family in families().values() for name in family.architectures]
    assert len(names) == len(set(names))
