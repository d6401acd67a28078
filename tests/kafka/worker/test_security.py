"""TLS, mutual TLS and SASL against real listeners, with secrets made for the run."""

import base64
import json
import secrets
import time
from types import SimpleNamespace

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from stream_knn.errors import ConfigError
from stream_knn.kafka.tools.topics import create_topics
from tests.brokers.client import Client
from tests.brokers.service import Service, command
from tests.kafka.configs import LINE, samples, window

PASSWORD = secrets.token_hex(8)
WRONG = secrets.token_hex(8)
SECURITY = "org.apache.kafka.common.security"


def write_identity(path, certificate, password=None):
    """A key and its certificate in one file, the key as PKCS #8, which Kafka needs."""
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    lock = serialization.BestAvailableEncryption(password.encode()) if password else None
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    encoded = key.private_bytes(pem, form, lock or serialization.NoEncryption())
    path.write_bytes(encoded + certificate.cert_chain_pems[0].bytes())
    return str(path)


def unsigned_token(lifetime):
    """What Kafka's validator for development takes."""
    now = int(time.time())
    parts = [{"alg": "none"}, {"sub": "worker", "iat": now - 7200, "exp": now + lifetime}]
    encoded = (base64.urlsafe_b64encode(json.dumps(each).encode()).rstrip(b"=") for each in parts)
    return b".".join([*encoded, b""]).decode()


@pytest.fixture(scope="module")
def secured(start_kafka, tmp_path_factory):
    folder, authority, stranger = tmp_path_factory.mktemp("tls"), trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(ca_file := str(folder / "ca.pem"))
    stranger.cert_pem.write_to_path(stranger_file := str(folder / "stranger.pem"))
    sasl = "listener.name.sasl.{}.sasl.jaas.config".format
    settings = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": write_identity(folder / "b", authority.issue_cert("127.0.0.1")),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": ca_file,
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512,OAUTHBEARER",
        sasl("plain"): f'{SECURITY}.plain.PlainLoginModule required user_worker="{PASSWORD}";',
        sasl("scram-sha-512"): f"{SECURITY}.scram.ScramLoginModule required;",
        sasl("oauthbearer"): f"{SECURITY}.oauthbearer.OAuthBearerLoginModule required "
        'unsecuredLoginStringClaim_sub="broker";',
    }
    account = ["--add-scram", f"SCRAM-SHA-512=[name=worker,password={PASSWORD}]"]
    listeners = {"SASL": "SASL_SSL", "MUTUAL": "SSL"}
    with start_kafka(settings=settings, listeners=listeners, format_with=account) as node:
        yield SimpleNamespace(
            client=Client(node.address),
            sasl=f"127.0.0.1:{node.ports['SASL']}",
            mutual=f"127.0.0.1:{node.ports['MUTUAL']}",
            trusted={"ca_file": ca_file},
            untrusted={"ca_file": stranger_file},
            identity=write_identity(folder / "c", authority.issue_cert("worker"), PASSWORD),
            false_identity=write_identity(folder / "d", stranger.issue_cert("worker")),
        )


async def assert_works(secured, folder, kafka):
    with Service(secured.client, folder, LINE | {"kafka": kafka}, create=False) as line:
        await create_topics(line.config, 1, 1)
        line.send("samples", samples([1]))
        async with line.worker():
            assert window(await line.ask({"x": 0})) == {"s1": "a"}
        assert not any(PASSWORD.encode() in path.read_bytes() for path in line.state.iterdir())


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512", "OAUTHBEARER"])
async def test_sasl_over_tls(secured, tmp_path, mechanism):
    is_token = mechanism == "OAUTHBEARER"
    (secret := tmp_path / "secret").write_text(
        f"{unsigned_token(3600) if is_token else PASSWORD}\n"
    )
    sasl = {"mechanism": mechanism, "username": "worker"}
    sasl["token_file" if is_token else "password_file"] = str(secret)
    kafka = {"bootstrap": secured.sasl, "tls": secured.trusted, "sasl": sasl}
    await assert_works(secured, tmp_path, kafka)


async def test_mutual_tls_with_an_encrypted_key(secured, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAM_KNN_TLS_KEY_PASSWORD", PASSWORD)
    tls = secured.trusted | {"cert_file": secured.identity}
    await assert_works(secured, tmp_path, {"bootstrap": secured.mutual, "tls": tls})


def test_every_command_logs_in_from_the_environment(secured, tmp_path):
    sasl = {"mechanism": "SCRAM-SHA-512"}
    table = LINE | {"kafka": {"bootstrap": secured.sasl, "tls": secured.trusted, "sasl": sasl}}
    login = {"STREAM_KNN_SASL_USERNAME": "worker", "STREAM_KNN_SASL_PASSWORD": PASSWORD}
    (file := tmp_path / "queries.csv").write_text("id,x\nq,1\n")
    with Service(secured.client, tmp_path, table, create=False) as line:
        assert command("topics", line.path, **login).returncode == 0
        assert command("send", line.path, file, "--as", "queries", **login).returncode == 0
        worker = line.spawn("--verbose", **login).wait_until_ready()
        worker.stop()
        assert json.loads(command("tail", line.path, "--no-follow", **login).stdout)["id"] == "q"
        assert PASSWORD not in worker.log


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("wrong password", r"refused the \[kafka.sasl\] login: Authentication failed"),
        ("wrong mechanism", r"refused the \[kafka.sasl\] login: UNSUPPORTED_SASL_MECHANISM"),
        ("expired token", r"refused the \[kafka.sasl\] token"),
        ("untrusted broker", "certificate verify failed"),
        ("system authorities", "certificate verify failed"),
        ("wrong host name", "Hostname mismatch"),
        ("untrusted client", "TLS with .* failed"),
        ("no client certificate", "TLS with .* failed"),
        ("wrong key password", "the key's password"),
    ],
)
async def test_a_refusal_comes_at_once_with_the_cause_and_no_secret(
    secured, tmp_path, monkeypatch, caplog, fault, cause
):
    def login(mechanism):
        sasl = {"mechanism": mechanism, "username": "worker"}
        return {"bootstrap": secured.sasl, "tls": secured.trusted, "sasl": sasl}

    def mutual(**tls):
        return {"bootstrap": secured.mutual, "tls": secured.trusted | tls}

    kafka = {
        "wrong password": login("SCRAM-SHA-512"),
        "wrong mechanism": login("SCRAM-SHA-256"),
        "expired token": login("OAUTHBEARER"),
        "untrusted broker": login("PLAIN") | {"tls": secured.untrusted},
        "system authorities": login("PLAIN") | {"tls": {}},
        "wrong host name": mutual()
        | {"bootstrap": secured.mutual.replace("127.0.0.1", "localhost")},
        "untrusted client": mutual(cert_file=secured.false_identity),
        "no client certificate": mutual(),
        "wrong key password": mutual(cert_file=secured.identity),
    }[fault]
    monkeypatch.setenv("STREAM_KNN_SASL_PASSWORD", WRONG)
    monkeypatch.setenv("STREAM_KNN_TLS_KEY_PASSWORD", WRONG)
    monkeypatch.setenv("STREAM_KNN_SASL_TOKEN", token := unsigned_token(-3600))

    with (
        Service(secured.client, tmp_path, LINE | {"kafka": kafka}, create=False) as line,
        pytest.raises(ConfigError, match=cause) as refusal,
    ):
        async with line.worker(patience=3):
            await line.until(lambda: False)

    said = f"{refusal.value} {caplog.text}"
    assert WRONG not in said and token not in said and "trying" not in said
