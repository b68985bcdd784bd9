import pytest

from tests.support.interface_models import export_tf1, export_tf2


@pytest.fixture(scope="session")
def tf1(tmp_path_factory):
    return export_tf1(tmp_path_factory.mktemp("tf1") / "model")


@pytest.fixture(scope="session")
def tf2(tmp_path_factory):
    return export_tf2(tmp_path_factory.mktemp("tf2") / "model")


@pytest.fixture(params=["tf1", "tf2"])
def source(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
