"""A new export keeps what people wrote: the card, its metadata, the files that it shows, and the licences."""

import shutil

import pytest
import yaml
from huggingface_hub import constants
from huggingface_hub.utils import filter_repo_objects

from hub_upload import fetch
from hub_upload.card import SIGNATURE, published

from .conftest import SOURCE_CARD
from .helpers import command, contents, fails, put_in_cache, write_files

LICENCES = [
    *("LICENSE/en", "LICENSE/ja", "LICENSES/MIT.txt", "MODEL_LICENCE.pdf", "docs/license.md", "Notice.md", "COPYING"),
    *("use_policy.md", "THIRD_PARTY_NOTICES", "Terms-of-Use.txt", "利用規約.md", "README_ja.md"),
]
SHOWN = ["figures/my chart.png", "bias.md"]
PRIVATE = ["notes.md", "figures/draft.png", "policy.pt", "license_check.py", ".cache/LICENSE", "run/LICENSE"]
RESULTS = "\n## Evaluation\n\nMMLU 71.3\n"


@pytest.fixture
def out(exports, tmp_path):
    return shutil.copytree(exports["jamba"], tmp_path / "out")


def card_of(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def edit_card(folder, changes, ending=""):
    text = card_of(folder)
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new, 1)
    write_files(folder, {"README.md": text + ending})
    return text + ending


def test_the_metadata_keeps_its_words(source, tmp_path):
    lines = ["license_name: 1.10", "inference: false", "version: 010", "released: 2025-1-2 3:04:05", "new_version:"]
    words = "language: [en, no]\nextra_gated_fields:\n  On: {type: select, options: [Yes, No]}\ntags: nsfw\n"
    write_files(source, {"README.md": "---\n" + words + "\n".join(lines) + "\n---\nText\n"})
    command("export", source, tmp_path / "out")
    header = card_of(tmp_path / "out").split("---\n")[1]
    assert set(lines) <= set(header.splitlines())
    metadata = yaml.safe_load(header)
    assert metadata["language"] == ["en", "no"] and metadata["tags"] == ["nsfw", "hybridlm", "jamba"]
    assert metadata["extra_gated_fields"] == {"On": {"type": "select", "options": ["Yes", "No"]}}


@pytest.mark.parametrize("in_place", [False, True])
def test_an_edited_card_stays_as_it_was_edited(source, out, tmp_path, in_place):
    """The next export is either made from the edited one, or written over it."""
    changes = {
        "license: other": "license: mit  # agreed with the publisher\nmetrics: [mmlu]",
        "- old": "- old\n- mine",
        SIGNATURE: f"# Zebra 3B\n\nTuned on letters. ![](scores.png)\n\n{SIGNATURE}",
    }
    want = edit_card(out, changes, RESULTS)
    write_files(out, {"scores.png": "a picture", "LICENSE.data": "The letters' terms"})
    new = out if in_place else tmp_path / "new"
    for _ in range(2):
        command("export", source if in_place else out, new, "--force")
        got = contents(new)
        assert [line for line in got["README.md"].decode().splitlines() if "Checksums" not in line] == [
            line for line in want.splitlines() if "Checksums" not in line
        ]
        assert got["scores.png"] and got["LICENSE.data"] and got["README.source.md"].decode() == SOURCE_CARD


@pytest.mark.parametrize("in_place", [False, True])
def test_what_a_user_wrote_into_our_block_moves_in_front_of_it(source, out, tmp_path, in_place):
    fresh = card_of(out)
    edit_card(out, {"# A `jamba` model": "# Zebra 3B", "Why is the sky blue?": "Dear Sir,"})
    new = out if in_place else tmp_path / "new"
    for _ in range(2):
        command("export", source if in_place else out, new, "--force")
        users, block = card_of(new).split("---\n")[2].split(SIGNATURE)
        assert block == fresh.split(SIGNATURE)[1]
        assert users.startswith("# Zebra 3B\n\n```python\nfrom") and "Dear Sir," in users and users.count("```") == 2


@pytest.mark.parametrize("line_end", ["\r\n", "\r", " \n"])
def test_our_paragraphs_in_an_edited_card_follow_the_export(source, exports, tmp_path, line_end):
    """The card has been to the hub and through somebody's editor."""
    first = tmp_path / "first"
    command("export", source, first, "--code-only", "--code-repo", "org/code", "--auto-architecture")
    write_files(first, {"README.md": (published(card_of(first), "me/model", "v2") + RESULTS).replace("\n", line_end)})
    command("export", source, first, "--force")
    assert card_of(first).split() == (card_of(exports["jamba"]) + RESULTS).split()


def test_a_card_of_the_users_own_is_left_alone_beside_the_publishers(source, out, tmp_path):
    write_files(out, {"README.md": "# Mine\n"})
    command("export", out, tmp_path / "new")
    assert contents(tmp_path / "new") == contents(out)
    command("export", source, out, "--force")
    assert card_of(out).endswith("\n---\n# Mine\n") and SIGNATURE not in card_of(out)


def test_two_edited_cards_are_both_kept(out, tmp_path):
    other = shutil.copytree(out, tmp_path / "other")
    texts = edit_card(out, {}, "\nOne\n"), edit_card(other, {}, "\nTwo\n")
    command("export", out, other, "--force")
    assert (card_of(other), (other / "README.earlier.md").read_text(encoding="utf-8")) == texts


def test_a_code_repo_keeps_its_edited_card(tmp_path):
    command("export", "--all", tmp_path)
    want = edit_card(tmp_path / "plamo2", {}, RESULTS)
    command("export", "--all", tmp_path, "--force")
    assert card_of(tmp_path / "plamo2") == want


@pytest.mark.parametrize("by_id", [False, True])
def test_every_licence_and_what_the_card_shows_and_nothing_else(source, exports, tmp_path, monkeypatch, by_id):
    write_files(source, {name: name for name in [*LICENCES, *SHOWN, *PRIVATE, "run/config.json"]})
    (source / "README.md").unlink()
    write_files(source, {"Readme.md": "![](./figures/my%20chart.png) and [bias](bias.md), not [](../outside.md)"})
    write_files(tmp_path, {"outside.md": "private"})

    def download(repo, revision, **patterns):  # only what is asked for, with the hub client's own filter
        for name in filter_repo_objects(contents(source), **patterns):
            (tmp_path / "snapshot" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, tmp_path / "snapshot" / name)
        return tmp_path / "snapshot"

    monkeypatch.setattr(fetch, "snapshot_download", download)
    command("export", "org/model" if by_id else source, tmp_path / "out")
    got = contents(tmp_path / "out")
    assert got.keys() - contents(exports["jamba"]).keys() == {*LICENCES, *SHOWN}
    assert all(got[name] == name.encode() for name in LICENCES) and b"[bias]" in got["README.source.md"]


def test_a_licence_follows_the_source_unless_the_user_changed_it(source, out):
    write_files(source, {"LICENSE.txt": "New terms"})
    command("export", source, out, "--force")
    assert [path.read_text() for path in out.glob("LICENSE*.txt")] == ["New terms"]
    write_files(out, {"LICENSE.txt": "My terms"})
    command("export", source, out, "--force")
    assert {path.read_text() for path in out.glob("LICENSE*.txt")} == {"New terms", "My terms"}


def test_an_upgrade_from_the_hub_keeps_the_base_model(out, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    want = edit_card(out, {"license: other": "license: other\nbase_model: org/base"})
    put_in_cache(out, tmp_path / "hub", "me/model")
    command("export", "me/model", tmp_path / "new")
    assert card_of(tmp_path / "new") == want


def test_broken_metadata_is_named_and_nothing_is_replaced(source, out):
    edit_card(out, {"license: other": "license: [other"})
    before = contents(out)
    fails("out/README.md is not valid YAML", "export", source, out, "--force")
    assert contents(out) == before
