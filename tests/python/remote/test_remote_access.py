"""Reaching S3: credentials, URLs and the driver."""

import contextlib
import datetime
import email.utils
import json
import logging
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import torchcairn as tc
from abilities import REMOTE_DRIVER
from gateway import Gateway, Reply, error
from helpers import assert_same, run_python, weights
from object_store import ACCESS_KEY, BUCKET, REGION, SECRET_KEY, Relay, Server, free_port

PACKAGE = Path(tc.__file__).parent
DRIVER = "libtorchcairn_remote.so"


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials(url, name, monkeypatch, caplog, capfd):
    tc.save(url, weights(1))
    monkeypatch.setenv(name, "not-the-right-one")
    caplog.set_level(logging.INFO)
    for attempt in tc.load, lambda url: tc.save(url, {}), lambda url: tc.Manager(url, {}):
        with pytest.raises(tc.StorageError, match=f"{url}.*Check the credentials") as failure:
            attempt(url)
        shown = str(failure.value) + caplog.text + "".join(capfd.readouterr())
        assert not any(secret in shown for secret in ("not-the-right", ACCESS_KEY, SECRET_KEY))


def test_credentials_come_from_a_profile(url, tmp_path):
    file = tmp_path / "credentials"
    file.write_text(f"[lab]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n")
    environment = os.environ | {"AWS_SHARED_CREDENTIALS_FILE": str(file), "AWS_PROFILE": "lab"}
    del environment["AWS_ACCESS_KEY_ID"], environment["AWS_SECRET_ACCESS_KEY"]
    run_python("import torchcairn as tc; tc.save(sys.argv[1], [7])", url, env=environment)
    assert tc.load(url) == [7]


def without_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_a_profile_names_the_endpoint_the_region_and_a_program(server, url, tmp_path, monkeypatch):
    keys = {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY}
    (tmp_path / "keys").write_text(json.dumps(keys))
    (tmp_path / "config").write_text(
        f"[profile lab]\nregion = {REGION}\nendpoint_url = {server.endpoint}\n"
        f"credential_process = cat {tmp_path / 'keys'}\n"
    )
    without_keys(monkeypatch)
    # Were the profile not read, the request would still stay on this machine.
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("AWS_REGION")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    tc.save(url, [7])
    assert tc.load(url) == [7]


def test_a_containers_credentials_are_renewed_when_the_store_says_so(gateway, url, monkeypatch):
    expiry = (datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(1)).strftime(
        "%FT%TZ"
    )
    tokens = iter(["old", "new"])

    def rule(request):
        if request.target == "/role":
            keys = {"AccessKeyId": "a", "SecretAccessKey": "b", "Token": next(tokens)}
            return Reply(200, json.dumps(keys | {"Expiration": expiry}).encode())
        if request.headers["x-amz-security-token"] == "old":
            return error(400, "ExpiredToken")
        request.is_altered = True  # The gateway signs it with keys that the server knows.
        return request.forward()

    gateway.rule = rule
    without_keys(monkeypatch)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{gateway.endpoint}/role")
    tc.save(url, [7])
    assert tc.load(url) == [7]


def test_a_public_bucket_is_read_without_credentials(gateway, url, monkeypatch):
    tc.save(url, [7])
    without_keys(monkeypatch)
    with pytest.raises(tc.StorageError, match="Check the credentials"):
        tc.load(url)

    def allow_all(request):
        request.is_altered = "authorization" not in request.headers
        return request.forward() if request.is_altered else error(403, "AccessDenied")

    gateway.rule = allow_all
    assert tc.load(url) == [7]


def test_a_clock_that_is_off_is_set_by_the_stores(gateway, url):
    def an_hour_ahead(request):
        now = time.time() + 3600
        signed = datetime.datetime.strptime(request.headers["x-amz-date"], "%Y%m%dT%H%M%S%z")
        if abs(signed.timestamp() - now) > 900:
            return Reply(403, headers={"date": email.utils.formatdate(now, usegmt=True)})
        request.is_altered = True
        return request.forward()

    gateway.rule = an_hour_ahead
    tc.save(url, [7])
    assert tc.load(url) == [7]


@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_the_proxy_variables_apply(server, url, monkeypatch, case):
    with contextlib.closing(Gateway(server)) as proxy:
        monkeypatch.setenv(case("http_proxy"), proxy.endpoint.replace("//", "//user:word@"))
        tc.save(url, weights(12), threads=1)
        assert all(it.target.startswith(server.endpoint) for it in proxy.requests)
        assert proxy.requests[0].headers["proxy-authorization"] == "Basic dXNlcjp3b3Jk"
        monkeypatch.setenv(case("no_proxy"), "example.invalid,127.0.0.1")
        assert proxy.count(lambda: tc.verify(url)) == 0


@pytest.fixture
def secure(tmp_path, monkeypatch):
    if shutil.which("openssl") is None:
        pytest.skip("openssl is not on PATH")
    (tmp_path / "certs").mkdir()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout private.key -out public.crt"
    command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path / "certs", check=True, capture_output=True)
    with Server(tmp_path) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_certificate_is_checked(secure, url, monkeypatch, variable):
    with pytest.raises(tc.StorageError, match="AWS_CA_BUNDLE"):
        tc.save(url, {})
    monkeypatch.setenv(variable, str(secure.certificate))
    tc.save(url, weights(12), threads=1)
    assert_same(tc.load(url), weights(12))
    monkeypatch.setenv("AWS_ENDPOINT_URL", secure.endpoint.replace("127.0.0.1", "localhost"))
    with pytest.raises(tc.StorageError, match="AWS_CA_BUNDLE"):
        tc.load(url)


def test_tls_goes_through_a_proxys_tunnel(secure, url, monkeypatch):
    with contextlib.closing(Relay(secure, is_tunnel=True)) as proxy:
        proxy.watch = (sent := []).append
        monkeypatch.setenv("AWS_CA_BUNDLE", str(secure.certificate))
        monkeypatch.setenv("https_proxy", proxy.endpoint)
        tc.save(url, weights(12), threads=1)
        assert_same(tc.load(url, threads=1, memory_budget=1 << 20), weights(12))
    assert sum(map(len, sent)) > 1 << 20
    assert SECRET_KEY.encode() not in b"".join(sent)


def test_a_missing_bucket_is_no_fresh_start(url):
    absent = "s3://no-such-bucket/run"
    for attempt in tc.load, lambda url: tc.save(url, {}), lambda url: tc.Manager(url, {}):
        with pytest.raises(tc.StorageError, match="bucket 's3://no-such-bucket' does not exist"):
            attempt(absent)
    with pytest.raises(tc.NotFoundError, match=url):
        tc.load(url)


@pytest.mark.parametrize(
    "bad",
    [
        f"s3://user:hunter2@{BUCKET}/run",
        f"s3://user:hunter2/more@{BUCKET}/run",
        f"s3://{BUCKET}/run?secret_key=hunter2",
        "s3:///hunter2",
        "hdfs://user:hunter2@127.0.0.1/run",
    ],
)
def test_a_url_with_credentials_is_refused_and_not_repeated(bad):
    with pytest.raises(tc.InvalidArgumentError, match="come from the environment") as failure:
        tc.save(bad, {})
    assert "hunter2" not in str(failure.value)


def test_a_url_that_pathlib_collapsed_is_not_a_local_path(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tc.InvalidArgumentError, match="as a string"):
        tc.save(Path(url), {})
    assert list(tmp_path.iterdir()) == []


def test_without_the_driver_the_error_says_what_to_install(url, tmp_path, monkeypatch):
    shutil.copytree(PACKAGE, tmp_path / "torchcairn", ignore=shutil.ignore_patterns(DRIVER))
    monkeypatch.delenv("TORCHCAIRN_REMOTE_PATH", raising=False)
    code = "sys.modules['torchcairn_remote'] = None\n"
    code += "import torchcairn as tc; tc.save('local', {}); tc.save(sys.argv[1], {})"
    errors = run_python(code, url, cwd=tmp_path, check=False).stderr
    assert "StorageError: 's3://' needs torchcairn's driver" in errors
    assert "pip install pyarrow" in errors
    tc.verify(tmp_path / "local")


@pytest.mark.parametrize(("place", "is_same_version"), [(".", True), ("far", True), (".", False)])
def test_the_companions_driver_is_used_if_it_is_of_this_version(
    place, is_same_version, url, tmp_path, monkeypatch
):
    monkeypatch.delenv("TORCHCAIRN_REMOTE_PATH", raising=False)
    shutil.copytree(PACKAGE, tmp_path / "torchcairn", ignore=shutil.ignore_patterns(DRIVER))
    driver = Path(
        shutil.copytree(REMOTE_DRIVER.parent, tmp_path / place / "torchcairn_remote/lib"), DRIVER
    )
    if not is_same_version:
        ours = f"{tc.__version__}+".encode()
        driver.write_bytes(driver.read_bytes().replace(ours, b"9" + ours[1:]))
    code = "sys.path.insert(0, sys.argv[2]); import torchcairn as tc; tc.save(sys.argv[1], [1])"
    errors = run_python(code, url, tmp_path / place, cwd=tmp_path, check=is_same_version).stderr
    if is_same_version:
        assert tc.load(url) == [1]
    else:
        assert "belongs to another torchcairn" in errors
        assert f'pip install "torchcairn[remote]=={tc.__version__}"' in errors
