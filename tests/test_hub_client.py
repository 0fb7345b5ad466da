import selectors
import socket

from huggingface_hub import constants

from unistream_jax.hub_client import hub_client


def test_a_timeout_of_years_becomes_one_that_a_socket_can_wait(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    timeout = hub_client().constants.HF_HUB_ETAG_TIMEOUT
    first, second = socket.socketpair()
    with first, second, selectors.DefaultSelector() as selector:
        selector.register(first, selectors.EVENT_WRITE)
        assert selector.select(timeout)


def test_a_usual_timeout_stays(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 45)
    assert hub_client().constants.HF_HUB_ETAG_TIMEOUT == 45
