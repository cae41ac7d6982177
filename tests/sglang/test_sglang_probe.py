"""A checkout that does not fit gets one message."""

import pytest

from multikv_conformance.backends.sglang import probe
from multikv_contract import BadInput


def test_it_says_how_to_install_sglang(monkeypatch):
    monkeypatch.setattr(probe, "find_spec", lambda name: None)
    with pytest.raises(BadInput, match="nox -s sglang"):
        probe.load_sglang.__wrapped__()


def test_all_that_a_checkout_lacks_is_named(real_sglang, monkeypatch):
    monkeypatch.delattr("sglang.srt.speculative.spec_utils.prepare_mamba_track_for_verify")
    monkeypatch.delattr("sglang.srt.managers.scheduler.Scheduler.init_request_receiver")
    with pytest.raises(BadInput) as error:
        probe.load_sglang.__wrapped__()
    assert "spec_utils.prepare_mamba_track_for_verify" in error.value.cause
    assert "Scheduler.init_request_receiver" in error.value.cause
