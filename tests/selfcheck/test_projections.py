"""The checks of products and experts try what the model really uses."""

import numpy as np
import pytest
from msgspec.structs import replace

from ninelives.kernels import open_kernels
from ninelives.kernels.compare import Disagreement
from ninelives.kernels.reference import ReferenceKernels
from ninelives.selfcheck.checks import check
from ninelives.selfcheck.projections import matmul_operation
from ninelives.selfcheck.shapes import distinct_calls, reference, shallow
from ninelives.selfcheck.tasks import checks_for
from tests.gpu.worker.driving import worker_spec
from tests.support.tiny import write_tiny

KINDS = ("glm4_moe", "gemma4_moe", "gpt_oss", "minimax_m2", "gemma4_e2b")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: write_tiny(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def routed(**changes):
    return lambda routing, biases: (routing._replace(**changes), biases)


def without_bias_of(part):
    return lambda routing, biases: (routing, biases._replace(**{part: 0 * getattr(biases, part)}))


SLIPS = {
    "choosing without the bias": ("minimax_m2", routed(bias=None)),
    "choosing among all groups": ("glm4_moe", routed(groups=1, top_groups=1)),
    "no scaling factor": ("glm4_moe", routed(gains=None)),
    "other experts' gains": (
        "gemma4_moe",
        lambda routing, biases: (routing._replace(gains=np.roll(routing.gains, 1)), biases),
    ),
    **{f"no {part} bias": ("gpt_oss", without_bias_of(part)) for part in ("gate", "up", "down")},
}


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_of_the_experts_is_caught_even_in_bfloat16(models, name):
    kind, slip = SLIPS[name]

    class Slipping(ReferenceKernels):
        def experts(self, experts, routing, activation, first=0, biases=None):
            routing, biases = slip(routing, biases)
            return super().experts(experts, routing, activation, first, biases)

    with pytest.raises(Disagreement):
        check("experts", worker_spec(models[kind], dtype="bfloat16"), Slipping(), reference())


@pytest.mark.parametrize("kind", KINDS)
def test_the_cpu_kernels_pass_on_each_rank(models, kind):
    spec = worker_spec(models[kind], ranks=2, expert_parallel=kind != "gpt_oss")
    for operation in ("matmul", "experts") if spec.model.experts.layers else ("matmul",):
        check(operation, spec, open_kernels("cpu", spec.dtype), reference())


def test_a_format_that_only_a_late_layer_has_is_tried(tmp_path):
    spec = worker_spec(write_tiny(tmp_path, "qwen3_moe", quant="fp8", num_hidden_layers=4))
    model = replace(spec.model, quant=replace(spec.model.quant, ignored=(r"(?!model\.layers\.2\.)",)))
    calls = distinct_calls(replace(spec, model=model))
    tried = [matmul_operation(call.weights[0]) for call in calls if call.method == "experts"]
    assert tried == ["matmul", "fp8 matmul"] and shallow(model).num_layers == 3


def test_each_code_type_of_a_mixed_checkpoint_has_its_own_check(tmp_path):
    class Swapping(ReferenceKernels):
        def glu(self, weights, *rest):
            return super().glu(weights[::-1], *rest)

    spec = worker_spec(write_tiny(tmp_path, "qwen3", quant="modelopt_mixed"), dtype="bfloat16")
    assert {"fp8 matmul", "nvfp4 matmul"} <= set(checks_for(spec))
    check("fp8 matmul", spec, Swapping(), reference())
    with pytest.raises(Disagreement):
        check("nvfp4 matmul", spec, Swapping(), reference())


def test_a_table_that_is_only_looked_up_is_checked_but_not_tuned(models):
    spec = worker_spec(models["gemma4_e2b"])
    spec = replace(spec, model=replace(spec.model, vocab_size=5000))

    def tables(**options):
        shapes = (call.weights[0].shape for call in distinct_calls(spec, **options))
        return [width for rows, width in shapes if rows > 2000]

    assert tables() == [spec.model.hidden_size, 50]
    assert tables(cuts_vocabulary=False) == [spec.model.hidden_size]


def test_a_shallow_model_keeps_one_reader_of_each_kind_of_kv(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 4
    sizes = {"num_hidden_layers": 8, "layer_types": kinds, "num_kv_shared_layers": 4}
    model = shallow(worker_spec(write_tiny(tmp_path, "gemma4_e2b", **sizes)).model)
    assert (model.num_layers, model.shared_kv) == (6, ((4, 2), (5, 3)))
    assert [group.layers for group in model.attention_groups] == [(0, 2), (1, 3)]
