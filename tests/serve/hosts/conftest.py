import pytest

from tests.support.families import write_family


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return write_family(folder, "qwen3_5_moe", dtype="bfloat16", mtp=True)
