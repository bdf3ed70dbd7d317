"""Reaching S3: credentials, URLs and the driver."""

import logging
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import torchcairn as tc
from abilities import REMOTE_DRIVER
from helpers import assert_same, run_python, weights
from object_store import ACCESS_KEY, BUCKET, SECRET_KEY, Server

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


@pytest.mark.skipif(shutil.which("openssl") is None, reason="openssl is not on PATH")
def test_a_certificate_is_checked(url, tmp_path, monkeypatch):
    (tmp_path / "certs").mkdir()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout private.key -out public.crt"
    command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path / "certs", check=True, capture_output=True)
    with Server(tmp_path) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", secure.endpoint)
        with pytest.raises(tc.StorageError, match="AWS_CA_BUNDLE"):
            tc.save(url, {})
        monkeypatch.setenv("AWS_CA_BUNDLE", str(secure.certificate))
        tc.save(url, weights(12), threads=1)
        assert_same(tc.load(url), weights(12))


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
    assert "StorageError: 's3://' needs Arrow" in errors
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
