"""The mock of the hub, as a fixture."""

import pytest

from tests.serving.mock_hub import running_hub


@pytest.fixture
def hub():
    with running_hub() as running:
        yield running
