"""What the request supervisor knows of tenants."""

import pytest

from ninelives.lifecycle.supervisor import RequestSupervisor
from ninelives.lifecycle.validation import ValidRequest
from ninelives.messages.requests import Deliver, Hints, Recall
from ninelives.messages.steps import Sampling
from ninelives.text.tokenizer import byte_tokenizer

VALID = ValidRequest((1,) * 16, 0, 9, Sampling(), frozenset(), (), False, True, 0, "", Hints())


@pytest.mark.parametrize("shares", [False, True])
def test_a_job_names_its_tenant_and_call_and_only_its_tenant_hits_its_pages(shares):
    supervisor = RequestSupervisor(byte_tokenizer(), 9, lambda: 0.0, shares_prefixes=shares)
    first, second = (supervisor.spawn([VALID] * 2, tenant)[1].jobs for tenant in ("ann", "bob"))
    assert [(job.tenant, job.call) for job in first + second] == [("ann", 1)] * 2 + [("bob", 3)] * 2
    assert (list(first[0].key.page_digests(16)) == list(second[0].key.page_digests(16))) == shares
    assert supervisor.handle(Deliver([Recall(4, "preempted")]))[0].jobs == [second[1]]
