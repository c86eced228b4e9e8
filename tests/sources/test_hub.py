"""The real huggingface_hub, against a Hub on loopback that answers with the real one's codes and headers."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import tiny
from huggingface_hub import constants

from fitcheck.sources.hub_names import HubPlace, hub_place
from fitcheck.sources.models import find_model
from fitcheck.spec.errors import FitcheckError

MAIN, OLD = "a" * 40, "b" * 40
COMMITS = {"main": MAIN, "v1": OLD, "refs/pr/3": OLD, MAIN: MAIN, OLD: OLD}
LAYERS = {
    ("lab/model", MAIN, "config.json"): 2,
    ("lab/model", OLD, "config.json"): 3,
    ("lab/model", OLD, "step/10/config.json"): 4,
    ("lab/parts", MAIN, "text_encoder/config.json"): 5,
    ("lab/gated", MAIN, "config.json"): 6,
    ("lab/packed", MAIN, "model.Q4.gguf"): 0,
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.reply()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def reply(self):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        if len(parts) < 4:
            return 404, {}, b""
        repo, commit, file = "/".join(parts[:2]), COMMITS.get(unquote(parts[3])), "/".join(parts[4:])
        if self.server.failures:
            return self.server.failures.pop(), {}, b""
        if token == "hf_expired":
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        if repo not in {key[0] for key in LAYERS}:
            return 404 if token else 401, {"X-Error-Code": "RepoNotFound"}, b""
        if repo == "lab/gated" and token != "hf_member":
            return 403 if token else 401, {"X-Error-Code": "GatedRepo"}, b""
        if token == "hf_narrow":
            return 403, {}, b""
        if commit is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if parts[2] == "tree":
            files = [{"type": "file", "path": key[2], "size": 1, "oid": MAIN} for key in LAYERS if key[0] == repo]
            return 200, {}, json.dumps(files).encode()
        if (repo, commit, file) not in LAYERS:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        body = json.dumps(tiny.model(num_hidden_layers=LAYERS[repo, commit, file]).config).encode()
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.failures = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr("time.sleep", lambda _: None)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server
        server.shutdown()


def layers(name):
    return find_model(name).config["num_hidden_layers"]


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("gpt2", ("gpt2",)),
        ("lab/model@v1.0/step/10/", ("lab/model", "v1.0", "step/10")),
        ("hf://lab/model@refs/pr/3", ("lab/model", "refs/pr/3")),
        ("huggingface.co/lab/model?library=transformers", ("lab/model",)),
        ("https://huggingface.co/lab/model/discussions/4", ("lab/model",)),
        ("https://huggingface.co/gpt2/tree/main", ("gpt2",)),
        ("https://hf.co/lab/model/tree/refs%2Fpr%2F3/step", ("lab/model", "refs/pr/3", "step")),
        ("https://huggingface.co/lab/model/blob/main/config.json#L3", ("lab/model",)),
        ("https://huggingface.co/lab/model/resolve/v1/a/config.json?download=true", ("lab/model", "v1", "a")),
        ("./lab/model", None),
        ("runs/one/config.json", None),
    ],
)
def test_names_as_people_write_them(name, place):
    assert hub_place(name) == (place and HubPlace(*place))


def test_revisions_and_subfolders_are_fetched_once(hub):
    wanted = {"lab/model@v1": 3, "lab/model": 2, "lab/model@refs/pr/3/step/10": 4, "lab/parts/text_encoder": 5}
    assert {name: layers(name) for name in wanted} == wanted
    hub.failures = [429] * 9
    assert {name: layers(name) for name in wanted} == wanted
    assert find_model("lab/model@bbbbbbb/step/10").hub_options == {"revision": "bbbbbbb", "subfolder": "step/10"}


def test_a_cache_pinned_to_a_commit_answers_when_the_hub_does_not(hub, monkeypatch):
    assert layers(f"lab/model@{OLD}") == 3
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (layers("lab/model"), find_model("lab/model").origin) == (3, "Hugging Face cache, at commit bbbbbbb")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert layers("lab/model") == 2


def test_a_passing_503_is_retried(hub):
    hub.failures = [503] * 3
    assert layers("lab/model") == 2


@pytest.mark.parametrize(
    ("name", "token", "failures", "cause"),
    [
        ("lab/model", "hf_expired", [], "rejects your token"),
        ("lab/model", "hf_narrow", [], "token has no access"),
        ("lab/gated", "hf_outsider", [], "gated, and your token has no access"),
        ("lab/gated", None, [], "is gated. Accept"),
        ("lab/model", None, [429], "rate limit"),
        ("lab/model", None, [503] * 20, r"unavailable \(HTTP 503\)"),
        ("Qwen/Qwen3-8BB", None, [], "no model .* Did you mean Qwen/Qwen3-8B"),
        ("lab/missing", "hf_member", [], "no model"),
        ("lab/model@v9", None, [], 'no revision "v9"'),
        ("lab/parts", None, [], "Name a folder that has one: lab/parts/text_encoder"),
        ("lab/packed", None, [], "only GGUF files, and GGUF is not covered"),
    ],
)
def test_each_failure_says_what_it_is(name, token, failures, cause, hub, monkeypatch):
    hub.failures = list(failures)
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(FitcheckError, match=cause):
        find_model(name)


def test_offline_a_revision_is_not_answered_from_the_catalogue():
    with pytest.raises(FitcheckError, match="cannot reach the Hub"):
        find_model("Qwen/Qwen3-8B@v1")
