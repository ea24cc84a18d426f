"""A real S3 server behind a bad network, and the credentials that people have."""

import http.server
import json
import os
import random
import ssl
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest

from cachedoctor import CacheDoctorError, list_store, pull, push
from cachedoctor.store import cloud
from tests.support import fleet
from tests.support.common import one, run
from tests.support.network import link_to

HOST = {"fingerprint": fleet.GPU_HOST}
MOMENT = timedelta(seconds=0.01)


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setitem(
        cloud._RETRIES, "backoff", {"init_backoff": MOMENT, "max_backoff": 2 * MOMENT}
    )


@pytest.fixture
def link(s3, _minio, monkeypatch):
    with link_to(_minio) as link:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{link.server_address[1]}")
        yield link


def enlarge(entry, size):
    with one(entry, "*.llir").open("a") as file:
        file.write("; " + random.Random(1).randbytes(size).hex())


def test_slow_down_is_waited_out(s3, link, root, entry):
    link.refusals = 10
    assert push(root, s3, **HOST).transfer.kernels == 1 and link.refusals == 0


def test_a_request_that_hangs_is_made_again(s3, link, root, entry, monkeypatch):
    monkeypatch.setattr(cloud, "_SILENCE", timedelta(seconds=2))
    link.stalls = 1
    assert push(root, s3, **HOST).transfer.kernels == 1 and link.stalls == 0


def test_an_upload_may_take_longer_than_a_silence(s3, link, root, entry, monkeypatch):
    monkeypatch.setattr(cloud, "_SILENCE", timedelta(seconds=2))
    monkeypatch.setitem(cloud._RETRIES, "max_retries", 0)
    enlarge(entry, 1 << 20)
    link.pause = 0.2
    assert push(root, s3, **HOST).transfer.kernels == 1


def test_a_download_goes_on_where_it_was_dropped(s3, link, root, entry, tmp_path, monkeypatch):
    enlarge(entry, 5 << 20)
    push(root, s3, **HOST)
    # As when the drop comes after obstore's own window for retries.
    monkeypatch.setitem(cloud._RETRIES, "max_retries", 0)
    link.cut_after = 2 << 20
    assert pull(s3, tmp_path / "new", **HOST).transfer.kernels == 1 and link.cuts >= 2
    assert one(tmp_path / "new", "*.llir").read_bytes() == one(entry, "*.llir").read_bytes()


def test_a_private_authority(s3, _minio, tmp_path, monkeypatch):
    ca, ca_key, cert, key = (tmp_path / name for name in ("ca", "ca.key", "cert", "key"))
    new = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
    ]
    run(*new, "-subj", "/CN=test", "-keyout", ca_key, "-out", ca, check=True)
    leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    run(
        *new,
        *leaf,
        "-subj",
        "/CN=s3",
        "-CA",
        ca,
        "-CAkey",
        ca_key,
        "-keyout",
        key,
        "-out",
        cert,
        check=True,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
    with link_to(_minio, tls) as link:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{link.server_address[1]}")
        with pytest.raises(CacheDoctorError, match="certificate is not trusted"):
            list_store(s3)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(ca))
        assert list_store(s3).fingerprints == []


def test_a_proxy(s3, link, monkeypatch):
    monkeypatch.setenv("AWS_PROXY_URL", os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{fleet.free_port()}")
    assert list_store(s3).fingerprints == []


@pytest.mark.parametrize("prefix", ["redirect-model", "certificate", "NoSuchBucket/timeout"])
def test_the_cause_is_not_read_from_the_url(s3, monkeypatch, prefix):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(CacheDoctorError, match="credentials were refused"):
        list_store(f"s3://kernels/{prefix}")


@pytest.mark.parametrize("name", ["AWS_ENDPOINT_URL_S3", "AWS_SESSION_TOKEN", "AWS_PROFILE"])
def test_an_empty_variable_counts_as_unset(s3, monkeypatch, name):
    monkeypatch.setenv(name, "")
    assert list_store(s3).fingerprints == [] and os.environ[name] == ""


@pytest.fixture
def no_keys(s3, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)


@pytest.mark.parametrize("profile", ["default", "team"])
def test_keys_in_a_profile(s3, no_keys, root, entry, monkeypatch, profile):
    pytest.importorskip("boto3")
    keys = f"[{profile}]\naws_access_key_id={fleet.KEY}\naws_secret_access_key={fleet.SECRET}\n"
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(keys)
    if profile != "default":
        monkeypatch.setenv("AWS_PROFILE", profile)
    assert push(root, s3, **HOST).transfer.kernels == 1


@pytest.mark.parametrize(
    "config",
    [
        "",
        "[profile team]\nregion=us-east-1",
        "[profile team]\ncredential_process=sh -c 'echo SECRET >&2; exit 1'",
    ],
)
def test_a_profile_that_gives_nothing_is_named(s3, no_keys, monkeypatch, config):
    pytest.importorskip("boto3")
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(config)
    monkeypatch.setenv("AWS_PROFILE", "team")
    with pytest.raises(CacheDoctorError, match="profile team gives no credentials") as error:
        list_store(s3)
    assert "SECRET" not in str(error.value)


def test_a_profile_without_boto3(s3, no_keys, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.setenv("AWS_PROFILE", "team")
    with pytest.raises(CacheDoctorError, match="needs boto3"):
        list_store(s3)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "token", "AWS_ROLE_ARN is not"),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://127.0.0.1:1", "TOKEN_FILE is not"),
        ("AWS_SKIP_SIGNATURE", "false", "no credentials were found"),
    ],
)
def test_half_an_identity_makes_no_client(s3, no_keys, monkeypatch, name, value, words):
    monkeypatch.setattr("obstore.store.from_url", lambda *_, **__: pytest.fail("it made a client"))
    monkeypatch.setenv(name, value)
    with pytest.raises(CacheDoctorError, match=words):
        list_store(s3)


def test_a_key_that_another_tool_wrote_does_not_stop_the_store(s3, root, entry):
    import boto3

    bucket, _, prefix = s3.removeprefix("s3://").partition("/")
    push(root, s3, **HOST)
    boto3.client("s3").put_object(Bucket=bucket, Key=f"{prefix}/logs/a\x01b", Body=b"")
    assert [summary.kernels for summary in list_store(s3).fingerprints] == [1]


class Google(http.server.BaseHTTPRequestHandler):
    """The token service of a federation, and an empty bucket."""

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_POST(self):
        is_ours = b"subject_token=from-ci" in self.rfile.read(int(self.headers["Content-Length"]))
        token = {"access_token": "federated", "expires_in": 3600}
        self.answer(*(200, json.dumps(token)) if is_ours else (400, '{"error": "invalid_grant"}'))

    def do_GET(self):
        self.server.askers.append(self.headers["Authorization"])
        self.answer(200, "<ListBucketResult></ListBucketResult>")

    def log_message(self, *arguments):
        pass


def test_a_google_federation_asks_as_itself_or_not_at_all(tmp_path, monkeypatch):
    pytest.importorskip("google.auth")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Google) as server:
        server.askers, address = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        credentials = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/ci",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{address}/token",
            "credential_source": {"file": str(tmp_path / "token")},
        }
        (tmp_path / "google.json").write_text(json.dumps(credentials))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "google.json"))
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"):
            monkeypatch.setenv(name, address.removeprefix("http://"))
        monkeypatch.setenv("GOOGLE_BASE_URL", address)
        monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
        (tmp_path / "token").write_text("from-ci")
        assert list_store("gs://kernels/llama").fingerprints == []
        (tmp_path / "token").write_text("expired")
        with pytest.raises(CacheDoctorError, match="gives no credentials"):
            list_store("gs://kernels/llama")
        (tmp_path / "google.json").write_text("")
        with pytest.raises(CacheDoctorError, match="holds no Google credentials"):
            list_store("gs://kernels/llama")
        server.shutdown()
    assert set(server.askers) == {"Bearer federated"}
