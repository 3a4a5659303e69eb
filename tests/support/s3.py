"""A real S3 server on loopback, whose clients cannot wander elsewhere."""

import contextlib
import itertools
import logging
import threading

SAFE = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": "/dev/null", "AWS_SHARED_CREDENTIALS_FILE": "/dev/null"}


class Server:
    def __init__(self):
        import s3fs  # not at the top, so that `pytest -m gpu` collects without these
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._numbers = create_backend_app("s3"), itertools.count()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{self._server.port}"
        self.environment = SAFE | {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.files = s3fs.S3FileSystem(key="testing", secret="testing", endpoint_url=endpoint, use_listings_cache=False)
        self._hook = None

    def new_bucket(self):
        url = f"s3://bucket-{next(self._numbers)}"
        self.files.mkdir(url)
        return url

    @contextlib.contextmanager
    def watched_by(self, hook):
        """`hook(method, path)` runs before each request, which is refused if it gives True."""
        self._hook = hook
        try:
            yield
        finally:
            self._hook = None

    def _serve(self, request, respond):
        if self._hook and self._hook(request["REQUEST_METHOD"], request["PATH_INFO"]):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("403 Forbidden", [("Content-Type", "application/xml")])  # which the client does not retry itself
            return [b"<Error><Code>AccessDenied</Code><Message>Not now</Message></Error>"]
        return self._moto(request, respond)

    def close(self):
        self._server.shutdown()
