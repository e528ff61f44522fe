"""A declared request takes back a classic offer that has been held for two seconds."""

import pytest

from tests.core.harness import Harness


@pytest.fixture
def h():
    h = Harness()
    h.agents(3, "cpus:4")
    h.framework("holder")
    return h


def test_a_young_offer_is_left_alone(h):
    h.job("j", "cpus:1")
    h.advance(1.999)
    assert not h.running()
    h.advance(0.001)
    assert h.running()
    assert [each.reason for each in h.rescinded()] == ["a declared request needs it"]


def test_only_as_many_old_offers_are_taken_as_are_needed_and_at_once(h):
    h.advance(5)
    h.job("j", "cpus:1", count=5)
    assert len(h.running()) == 5
    assert len(h.rescinded()) == 2


def test_the_request_comes_before_other_classic_frameworks(h):
    h.framework("ahead in order")
    h.advance(5)
    h.job("j", "cpus:4")
    assert h.running()


def test_nothing_is_taken_for_a_request_that_fits_elsewhere(h):
    h.advance(5)
    h.job("j", "cpus:1", count=1)
    h.job("k", "cpus:1", count=3)
    assert (len(h.running()), len(h.rescinded())) == (4, 1)


def test_nothing_is_taken_for_a_request_that_would_still_not_fit(h):
    for name in ("a0", "a1", "a2"):
        h.load(name, cpus=(3, 0))
    h.job("too large", "cpus:5")
    h.job("unsafe", "cpus:2")
    h.advance(10)
    assert not h.rescinded()


def test_a_declared_offer_is_never_taken():
    h = Harness()
    h.framework("f", declares_requests=True)
    h.agent("a", "cpus:4")
    h.request("f", "cpus:4", 1)
    h.job("j", "cpus:1")
    h.advance(29)
    assert not h.rescinded()
