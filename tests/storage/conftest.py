import pytest

from sft_app.storage import urls
from tests.storage.mock_s3 import MockS3


@pytest.fixture
def s3(monkeypatch, tmp_path):
    server = MockS3()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setattr(urls, "RETRY_SECONDS", (0.3,) * 20)
    monkeypatch.chdir(tmp_path)
    yield server
    server.stop()
    urls.forget_credentials()
