import json

import pytest

from tests.helpers import random_chats
from tests.hub.mock_hub import Client, MockHub


def as_lines(count, seed):
    return "".join(json.dumps(row) + "\n" for row in random_chats(count, seed=seed))


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """It holds the model owner/tiny and the data sets owner/chats and owner/held, and this process is its client."""
    server = MockHub()
    server.push("model", "owner/tiny", tiny_model)
    server.push("dataset", "owner/chats", {f"data/train-0000{n}-of-00002.jsonl": as_lines(20, n) for n in range(2)})
    server.push("dataset", "owner/held", {"test.jsonl": as_lines(5, 2)})
    Client(server.url, tmp_path / "hf")(monkeypatch)
    yield server
    server.shutdown()
    server.server_close()
