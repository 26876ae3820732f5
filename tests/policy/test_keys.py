import hashlib

import pytest

from controller.policy import PolicyError, load_policy
from controller.policy.summary import summarise

SECRET = "sk_7f3a9c1e55d04b"


@pytest.fixture
def load(tmp_path):
    def load(tenants):
        (tmp_path / "p.yaml").write_text(
            f"version: 1\naccess:\n  tenants:\n    {tenants}\n", encoding="utf-8"
        )
        return load_policy(str(tmp_path / "p.yaml"))

    return load


def sha256(key):
    return hashlib.sha256(key.encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_come_from_the_file_a_variable_another_file_or_a_digest(load, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("APP_KEY", "second\n")
    (tmp_path / "keys").write_bytes("# old, then new\r\nthird \r\n\r\nfourth".encode(encoding))
    digest = sha256("fifth").hexdigest().upper()
    access = load(f"- keys: [first, env: APP_KEY, 'file:{tmp_path}/keys', sha256:{digest}]").access
    keys = ("first", "second", "third", "fourth", "fifth")
    assert list(access.read_keys()) == [sha256(key).digest() for key in keys]
    assert access.key_files() == [tmp_path / "keys"]


def test_nothing_that_prints_a_policy_shows_a_key_or_its_digest(load):
    policy = load(f"- {{name: app, keys: {SECRET}}}")
    shown = f"{policy!r} {policy.model_dump_json()} {policy.model_dump()} {summarise(policy)}"
    assert "app: keys (hidden); may transcribe, monitor" in shown
    assert SECRET not in shown
    assert sha256(SECRET).hexdigest() not in shown


@pytest.mark.parametrize(
    ("tenants", "cause"),
    [
        (f"- {SECRET}", "expected 'key: value' pairs"),
        (SECRET, "expected a list"),
        (f"- keys:{SECRET}", "expected 'key: value' pairs"),
        (f"- name: a\n      keys:{SECRET}\n      weight: 2", "a colon and a space"),
        (f"- {{name: a, keys: one, {SECRET}}}", "unknown key"),
        (f"- key: {SECRET}", "did you mean 'keys'"),
        (f"- keys: Bearer {SECRET}", "without a space"),
        (f"- keys: enw:{SECRET}", "write env:NAME"),
        (f"- keys: ${{{SECRET}}}", "leading $"),
        (f"- keys: sha256:{SECRET}", "64 hexadecimal digits"),
        (f"- keys: [[{SECRET}]]", "is not a key"),
        (f"- keys: *{SECRET}", "must be in quotes"),
        (f"- keys: [!{SECRET} ]", "is not supported"),
        ("- keys: None", "is not a switch"),
        ("- keys: file:keys.txt", "a whole path"),
    ],
)
def test_a_mistake_is_named_without_quoting_the_key(load, tenants, cause):
    with pytest.raises(PolicyError) as raised:
        load(tenants)
    assert cause in str(raised.value)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize("keys", ["", "[]", "''"])
def test_keys_left_empty_by_a_template_do_not_let_every_caller_in(load, keys):
    with pytest.raises(PolicyError, match="is empty"):
        load(f"- name: app\n      keys: {keys}")


def test_keys_that_cannot_be_read_stop_only_the_daemon(load, monkeypatch):
    monkeypatch.setenv("EMPTY_KEY", " ")
    monkeypatch.delenv("ABSENT_KEY", raising=False)
    policy = load("- keys: [env:ABSENT_KEY, env:EMPTY_KEY, file:/absent/key, same]\n    - keys: same")
    with pytest.raises(PolicyError) as raised:
        policy.access.read_keys()
    for cause in ("ABSENT_KEY is not set", "holds no key", "cannot be read", "'tenant-1' has the same key"):
        assert cause in str(raised.value)
        assert cause in "".join(summarise(policy))


def test_only_tenants_that_send_work_have_a_share(load):
    policy = load("- {name: app, keys: a, weight: 3}\n    - {name: prometheus, keys: b, may: monitor}")
    assert policy.settings().tenant_weights == {"app": 3}


def test_a_misspelt_class_gets_a_note(load):
    lines = summarise(load("- {name: app, keys: a, default_class: Batch, classes: live}"))
    assert [line for line in lines if line.startswith("note")] == [
        "note: app's class 'Batch' is not in classes, so it ranks as default; did you mean 'batch'?"
    ]
