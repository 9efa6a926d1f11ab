import pytest

from tests.intake.team import Team


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path)
