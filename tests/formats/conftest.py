import os

import pytest


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """These tests prepare data hundreds of times, and none is about surviving a crash."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
