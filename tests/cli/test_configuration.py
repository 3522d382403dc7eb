"""The options of `ssmrt serve` from the environment and from a file, and `ssmrt --version`."""

import tomllib

import pytest

import ssmrt.server as server


@pytest.fixture
def asked(monkeypatch):
    """The arguments that the command gives to `serve`."""
    arguments = {}
    monkeypatch.setattr(
        server, "serve", lambda models, **options: arguments.update(options, models=models)
    )
    monkeypatch.setattr("ssmrt.server.observability.logs.configure_logging", lambda *_: None)
    return arguments


def test_version_is_the_projects(ssmrt, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    assert ssmrt("--version") == (0, f"ssmrt {project['version']}\n", "")


def test_the_command_line_comes_before_the_environment_and_that_before_the_file(
    ssmrt, asked, tmp_path, monkeypatch
):
    lines = ['models = ["a.onnx", "b=c.onnx"]', "port = 1", "slots = 1", "max-queue = 1"]
    lines += ["top_p = 0.5", "ray = true", 'api-key = "from-file"']
    (tmp_path / "s.toml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    environment = {
        "CONFIG": str(tmp_path / "s.toml"),
        "PORT": "not used, so not checked",
        "SLOTS": "2",
        "HOST": "",
        "API_KEY": "a,b\r\nc\n",
        "ALLOW_ORIGIN": "https://a.example, https://b.example",
    }
    for name, value in environment.items():
        monkeypatch.setenv(f"SSMRT_{name}", value)
    assert ssmrt("serve", "--port", 3) == (0, "", "")
    settings, limits = asked["settings"], asked["loading"].limits
    assert (asked["port"], limits.max_sequences, settings.max_queue) == (3, 2, 1)
    assert (list(asked["models"]), asked["host"]) == (["a.onnx", "b=c.onnx"], "127.0.0.1")
    assert (settings.sampling.top_p, asked["replicas"]) == (0.5, 1)
    assert settings.api_keys == ("a,b", "c")
    assert settings.allowed_origins == ("https://a.example", "https://b.example")

    monkeypatch.setenv("SSMRT_RAY", "0")
    assert ssmrt("serve", "d.onnx", "--port", 3)[0] == 0
    assert (list(asked["models"]), asked["replicas"]) == (["d.onnx"], None)


@pytest.mark.parametrize(
    ("text", "environment", "words"),
    [
        ("max-queu = 1", {}, "'max-queu', which is no option (try max_queue)"),
        ("port = 70000", {}, "port in "),
        ("port = true", {}, "port in "),
        ("port = [1, 2]", {}, "one value"),
        ("port = ", {}, "is not TOML"),
        ("[models]\na = 'b'", {}, "must be text"),
        ("top-k = 1\ntop_k = 2", {}, "twice"),
        ("temperature = -1", {}, "temperature must be"),
        ("", {"SSMRT_PORT": "tcp://service:80"}, "SSMRT_PORT"),
        ("", {"SSMRT_API_KEY": "two words"}, "without spaces"),
        ("", {"SSMRT_API_KEY": "\n"}, "not empty"),
        ("quantize = 'int8'", {}, "--quantize is for a checkpoint"),
    ],
)
def test_a_bad_setting_is_one_line_that_says_where_it_is(
    ssmrt, asked, tmp_path, monkeypatch, text, environment, words
):
    (tmp_path / "s.toml").write_text(text)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    status, _, err = ssmrt("serve", "a.onnx", "--config", tmp_path / "s.toml")
    assert (status, err.count("\n"), asked) == (2, 1, {})
    assert words in err
