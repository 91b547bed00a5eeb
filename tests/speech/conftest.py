import pytest

from tests.speech.models import save_whisper


@pytest.fixture(scope="session")
def whisper_folder(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))
