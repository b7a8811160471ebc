import pytest
import torch


@pytest.fixture(autouse=True)
def _scratch_store(tmp_path, monkeypatch):
    monkeypatch.setenv("EVALDETECT_STORE", str(tmp_path / "store"))


@pytest.fixture(autouse=True)
def _threads(request):
    """Tiny models run faster on one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(before if request.node.get_closest_marker("slow") else 1)
    yield
    torch.set_num_threads(before)
