import pytest

from cuda.nvidia import build_stand_in


@pytest.fixture(scope="package")
def stand_in(tmp_path_factory):
    return build_stand_in(tmp_path_factory.mktemp("nvidia"))
