"""What every family must bring: a forward file that takes the tensors of its spec, and a tiny model."""

import sys
from functools import partial

import pytest

from ninelives.gpu.worker.loading import load_model
from ninelives.kernels import open_kernels
from ninelives.models.manifest import is_skipped, manifest
from ninelives.models.reading import native_families
from ninelives.models.registry import families, open_checkpoint
from ninelives.weights.checkpoint import Checkpoint
from tests.gpu.worker.driving import worker_spec
from tests.models.test_parity import TINY
from tests.support.tiny import write_tiny
from tests.support.tiny_pooling import write_encoder
from tests.support.tiny_vision import write_tiny_vision


@pytest.mark.parametrize("family", sorted(set(native_families().values()) - {"bert"}))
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


@pytest.mark.parametrize("architecture", ["BertForSequenceClassification", "XLMRobertaModel"])
def test_an_encoder_s_spec_and_its_tiny_agree_on_the_tensors(tmp_path, architecture):
    spec = worker_spec(write_encoder(tmp_path, architecture), "reference", load_format="dummy")
    load_model(spec, open_kernels("reference"), lambda done, total: None, sys.maxsize)
    tiny = open_checkpoint(spec.model, tmp_path)
    tiny.skip(partial(is_skipped, spec.model))
    for tensor in manifest(spec.model):
        tiny.take(tensor.name, *tensor.shape)
    tiny.check_all_taken()


def test_no_architecture_has_two_families():
    names = [name for family in families().values() for name in family.architectures]
    assert len(names) == len(set(names))
