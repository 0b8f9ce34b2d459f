import pytest

from ninelives.config.files import read_model
from ninelives.config.memory import GIB, Memory
from ninelives.config.resolve import resolve
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.specs.speculation import Speculation
from tests.support.tiny import write_tiny


def deploy(folder, **config):
    settings = EngineSettings(speculative_config=config or None)
    return resolve("tiny", folder, read_model(folder)[0], settings, Memory(8 * GIB, 8 * GIB))


@pytest.mark.parametrize(
    ("keys", "shortest", "longest"),
    [
        ({}, 2, 5),
        ({"prompt_lookup_max": 1}, 1, 1),
        ({"prompt_lookup_min": 7}, 7, 7),
        ({"prompt_lookup_min": 3, "prompt_lookup_max": 4}, 3, 4),
    ],
)
def test_ngram_keys(tiny, keys, shortest, longest):
    expected = Speculation(method="ngram", drafts=4, shortest_match=shortest, longest_match=longest)
    assert deploy(tiny, method="ngram", num_speculative_tokens=4, **keys).worker.speculation == expected


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"method": "mtp"}, r"declares no mtp\.\* head; use the method ngram"),
        ({"method": "ngram"}, "needs num_speculative_tokens"),
        ({"num_speculative_tokens": 2}, 'needs a "method"'),
        ({"method": "ngram", "num_speculative_tokens": 0}, ">= 1.*num_speculative_tokens"),
        ({"method": "ngram", "num_speculative_tokens": 10**6}, "<= 32"),
        ({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "above prompt_lookup_max"),
    ],
)
def test_what_cannot_work_is_refused(tiny, config, complaint):
    with pytest.raises(StartupError, match=complaint):
        deploy(tiny, **config)


@pytest.mark.parametrize("config", [{"method": "eagle3"}, {"model": "some/draft-model"}])
def test_another_method_is_a_notice_of_the_speed_lost(tiny, config):
    deployment = deploy(tiny, num_speculative_tokens=3, **config)
    assert deployment.worker.speculation is None
    assert ["without drafts, and slower" in notice for notice in deployment.notices] == [True]


def test_the_head_is_counted_in_the_weights_and_the_pages(tmp_path):
    plain = deploy(write_tiny(tmp_path, "qwen3_5"))
    drafting = deploy(tmp_path, method="qwen3_5_mtp", num_speculative_tokens=3, enforce_eager=True)
    assert drafting.sizes.page_bytes == 2 * plain.sizes.page_bytes  # the tiny model has one attention layer
    assert drafting.sizes.weight_bytes > plain.sizes.weight_bytes
    assert drafting.notices == ["These keys of --speculative-config have no effect: enforce_eager."]


@pytest.mark.parametrize(
    ("config", "ignored"),
    [
        ({"method": "mtp", "model": "another/head", "prompt_lookup_max": 3}, ["model, prompt_lookup_max."]),
        ({"method": "ngram", "model": "another/head", "prompt_lookup_max": 3}, ["model."]),
        ({"model": "[ngram]", "prompt_lookup_max": 3}, []),
    ],
)
def test_a_key_that_the_method_does_not_read_is_named(tmp_path, config, ignored):
    notices = deploy(write_tiny(tmp_path, "qwen3_5"), num_speculative_tokens=2, **config).notices
    assert [notice.partition("no effect: ")[2] for notice in notices] == ignored
