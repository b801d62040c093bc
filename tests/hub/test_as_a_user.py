"""Fresh processes and fresh environments. Each costs seconds, so each does all that it can."""

import json
import shlex
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hub_upload.card import published
from modeling.ops.backends import PACKAGES, TRITON

from ..snippets import PYTHONPATH, ROOT, page, snippets
from .helpers import command, contents, put_in_cache, run

TEXT, CHAT = "日本語の中文 camelCase'S      😀1234", [{"role": "user", "content": "aab 中文"}]
USER = """
import builtins, json, os, sys
builtins.input = lambda question: (print(question), os._exit(1))
sys.modules.update(dict.fromkeys(["modeling", "hub_upload", "triton", "fla", "tiktoken", "accelerate"]))
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

def use(repo):
    model = AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(repo, trust_remote_code=True)
    batch = tokenizer([text, "a"], padding=True, padding_side="left", return_tensors="pt")
    tokens = model.generate(**batch, max_new_tokens=4, do_sample=False).tolist()
    (output,) = model.generate_batch([tokenizer(text).input_ids], max_new_tokens=4, do_sample=False).values()
    assert output.prompt_ids + output.generated_tokens == tokens[0], (repo, output)
    home = type(model).__module__.split(".")[0]
    return model, tokenizer, [home, tokens, tokenizer.apply_chat_template(chat).input_ids]

text, chat, repos, snippets = json.loads(sys.argv[1])
results = {}
for repo in repos:
    model, tokenizer, results[repo] = use(repo)
    if repo in ("org/plamo2", "org/kimi_k3", "org/phi4flash"):
        model.save_pretrained(f"saved-{repo}")
        tokenizer.save_pretrained(f"saved-{repo}")
        results[f"saved-{repo}"] = use(f"saved-{repo}")[2]
for snippet in snippets:
    exec(snippet, {})
kept = AutoModelForCausalLM.from_pretrained("org/jamba", trust_remote_code=True)
del sys.modules["modeling"]
import modeling
results["package"] = use("org/jamba")[2]
ids = torch.tensor(results["package"][1][:1])
assert torch.equal(kept.generate(ids[:, :-4], max_new_tokens=4, do_sample=False), ids)
print(json.dumps(results))
"""


def by_the_package(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    batch = tokenizer([TEXT, "a"], padding=True, padding_side="left", return_tensors="pt")
    assert tokenizer.decode(batch.input_ids[0], skip_special_tokens=True) == TEXT
    with torch.no_grad():
        tokens = AutoModelForCausalLM.from_pretrained(folder).generate(**batch, max_new_tokens=4, do_sample=False)
    return [tokens.tolist(), tokenizer.apply_chat_template(CHAT).input_ids]


def test_exports_load_by_hub_id_without_hybridlm_or_triton(sources, exports, tmp_path, monkeypatch):
    """Also: generate_batch, a code repo, saving and loading again, a card's and the docs' snippets, the package."""
    docs = page("docs/publishing.md")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(sources["jamba"], "my-finetune")
    for line in "".join(snippets(docs, "sh")).splitlines():
        arguments = shlex.split(line)[1:]
        command(*arguments, *["--headers-only"] * (arguments[0] != "export"))  # the run has tests of its own
    repos = {f"org/{name}": folder for name, folder in exports.items()} | {"org/thin": tmp_path / "my-thin-repo"}
    assert not any(repos["org/thin"].glob("*.py"))
    for repo, folder in {**repos, "my-org/jamba-code": tmp_path / "code" / "jamba"}.items():
        put_in_cache(folder, tmp_path / "hub", repo)
    card = "".join(
        published((exports[name] / "README.md").read_text(), f"org/{name}", None) for name in ("kimi_k3", "plamo2")
    )
    job = json.dumps([TEXT, CHAT, list(repos), snippets(docs + card, "python")])
    got = json.loads(run(sys.executable, "-c", USER, job, cwd=tmp_path, PYTHONPATH=PYTHONPATH).splitlines()[-1])

    want = {f"org/{name}": ["transformers_modules", *by_the_package(folder)] for name, folder in sources.items()}
    want |= {f"saved-{repo}": want[repo] for repo in ("org/plamo2", "org/kimi_k3", "org/phi4flash")}
    assert got == want | {"org/thin": want["org/jamba"], "package": ["modeling", *want["org/jamba"][1:]]}


BY_NAME = """
import sys
sys.modules.update(dict.fromkeys(["hybridlm", "modeling"]))
import transformers
from trl.trainer.utils import create_model_from_path

for folder in sys.argv[1:]:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    as_serve_does = getattr(transformers, config.architectures[0]).from_pretrained(folder, trust_remote_code=True)
    for model in (as_serve_does, create_model_from_path(folder, trust_remote_code=True)):
        print(type(model).__module__.split(".")[0])
"""


@pytest.mark.slow
def test_with_auto_architecture_tools_that_go_by_name_run_the_exports_code(sources, tmp_path):
    """transformers has a class of Jamba's name, and none of PLaMo's."""
    for name in ("jamba", "plamo2"):
        command("export", sources[name], tmp_path / name, "--auto-architecture")
    assert run(sys.executable, "-c", BY_NAME, "jamba", "plamo2", cwd=tmp_path).split() == ["transformers_modules"] * 4


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """What a release is built from, as a Git repo."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("hybridlm", "modeling", "hub_upload"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Release"]):
        subprocess.run(git + arguments, cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.slow
@pytest.mark.once
def test_an_install_outside_the_checkout(clone, sources, exports, tmp_path):
    """The new environment borrows torch and the rest from this one, but none of its editable installs.

    An install from Git has to give the same files as one from a wheel, so only one of them is run.
    """
    venv.create(tmp_path / "env", symlinks=True)
    python, hybridlm = (tmp_path / "env" / "bin" / name for name in ("python", "hybridlm"))
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
    here, installed = {"cwd": tmp_path, "PYTHONPATH": ""}, []
    run(python, "-m", "pip", "wheel", *offline, clone, **here)
    for target in (f"git+{clone.as_uri()}", *tmp_path.glob("*.whl")):
        for folder in filter(Path.is_dir, list(packages.iterdir())):
            shutil.rmtree(folder)
        hybridlm.unlink(missing_ok=True)
        run(python, "-m", "pip", "install", *offline, "--ignore-installed", "--no-compile", target, **here)
        files = {name: data for name, data in contents(packages).items() if not name.endswith(("RECORD", "_url.json"))}
        installed.append((files, hybridlm.read_bytes()))
    assert installed[0] == installed[1]
    (metadata,) = packages.glob("hybridlm-*/METADATA")
    for package in (TRITON, *PACKAGES.values()):
        assert f"{package.distribution}<{package.unknown},>={package.oldest}" in metadata.read_text()

    run(hybridlm, "export", sources["kimi_linear"], "repo", **here)
    assert contents(tmp_path / "repo") == contents(exports["kimi_linear"])
    script = "import hybridlm, transformers, hub_upload.cli as cli; print(hybridlm.__file__, cli.__file__);"
    script += "cli.main(['verify', 'repo']);"
    script += "print(transformers.pipeline('text-generation', 'repo')('aab', max_new_tokens=2))"
    out = run(python, "-c", script, **here)
    assert all(path.startswith(str(packages)) for path in out.split()[:2])
    assert "logits differ by" in out and "\nok\n[{'generated_text': 'aab" in out


QUIET_USER = """
import os, sys
os.dup2(1, 2)
from transformers import AutoModelForCausalLM, AutoTokenizer

def use(**options):
    for folder in sys.argv[1:]:
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
        batch = AutoTokenizer.from_pretrained(folder, **options)("aab", return_tensors="pt")
        model.generate(**batch, max_new_tokens=2, do_sample=False)
        model.train()(**batch, labels=batch.input_ids).loss.backward()
        print(type(model).__module__.split(".")[0])

use(trust_remote_code=True)
import modeling
use(trust_remote_code=False)
assert "fla" not in sys.modules
"""


@pytest.mark.slow
def test_no_family_prints_a_warning_without_a_gpu(exports, tmp_path):
    plain = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    printed = run(sys.executable, "-c", QUIET_USER, *exports.values(), cwd=tmp_path, PYTHONPATH=PYTHONPATH, **plain)
    assert printed.splitlines() == ["transformers_modules"] * len(exports) + ["modeling"] * len(exports)
