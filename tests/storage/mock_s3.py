"""moto's S3 on loopback. It knows one key, and can be taken away and brought back."""

import logging
import threading
import uuid

from moto.server import create_backend_app
from werkzeug.serving import make_server

KEY = "dummy-key"


class MockS3:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app, self.port, self.on_request = create_backend_app("s3"), 0, lambda method, path: None
        self.is_up = False
        self.start()
        self.url = f"s3://bucket-{uuid.uuid4().hex[:8]}"
        self._app.test_client().put(self.url.removeprefix("s3:/"))
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True)
        self.port, self.is_up = self._server.server_port, True
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.is_up = False
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request, respond):
        self.on_request(request["REQUEST_METHOD"], request["PATH_INFO"])
        if not self.is_up:
            raise ConnectionResetError
        if f"={KEY}/" in (given := request.get("HTTP_AUTHORIZATION", "")):
            return self._app(request, respond)
        respond("403 Forbidden", [("Content-Type", "application/xml")])
        if request["REQUEST_METHOD"] == "HEAD":  # a body would be read as a broken second response
            return []
        return [f"<Error><Code>InvalidAccessKeyId</Code><Message>{given}</Message></Error>".encode()]
