import pytest

from .helpers import serving, write_agent


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    return write_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def served(agent):
    with serving(agent, "--max-model-len", "2000") as server:
        yield server
        assert server.metric('errors_total{status="500"}') == 0 and "Traceback" not in (agent / "log").read_text()
