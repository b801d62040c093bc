import itertools
import json
import pickle
import random
import re

import pytest
import tiktoken

from modeling.kimi_linear.tokenization_kimi_linear import PATTERN, TikTokenTokenizer
from modeling.plamo2.tokenization_plamo2 import Plamo2Tokenizer

from .vocabularies import KIMI_K3_MARKERS, KIMI_LINEAR_MARKERS, random_text, write_kimi, write_plamo


def plain_plamo(text, rows):
    """From the right, the best total score; ties go to the longest piece, and the byte fallback loses them."""
    pieces = {row[0]: (round(row[1] * 10000), index) for index, row in enumerate(rows) if row[2] != "BYTE"}
    byte_ids = {int(row[0][3:5], 16): index for index, row in enumerate(rows) if row[2] == "BYTE"}
    best = {len(text): (0, 0, [])}
    for i in reversed(range(len(text))):
        options = [(best[i + 1][0] - 10**7, 0, [byte_ids[byte] for byte in text[i].encode()] + best[i + 1][2])]
        for end in range(i + 1, min(i + 16, len(text)) + 1):
            if text[i:end] in pieces:
                score, index = pieces[text[i:end]]
                options.append((score + best[end][0], end - i, [index] + best[end][2]))
        best[i] = max(options)
    return best[0][2]


def tiktoken_for(ranks, markers=KIMI_LINEAR_MARKERS):
    special = {markers.get(i, f"<|reserved_token_{len(ranks) + i}|>"): len(ranks) + i for i in range(256)}
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


@pytest.mark.parametrize("seed", range(3))
def test_plamo_follows_the_plain_algorithm(tmp_path, seed):
    rows, rng = write_plamo(tmp_path, seed), random.Random(seed)
    tokenizer = Plamo2Tokenizer.from_pretrained(tmp_path)
    for text in ["", " " * 6, " " * 501, "<0x41>", "\0a\u2028", *(random_text(rng) for _ in range(200))]:
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == plain_plamo(text, rows), repr(text)
        assert tokenizer.decode(ids) == text


def test_plamo_markers(tmp_path):
    rows = write_plamo(tmp_path)
    tokenizer = Plamo2Tokenizer.from_pretrained(tmp_path, add_eos_token=True)
    a, b = plain_plamo("aab ", rows), plain_plamo("日本", rows)
    pair = tokenizer("aab <|plamo:op|>日本", "日本", return_special_tokens_mask=True)
    assert pair.input_ids == [1, *a, 4, *b, 2, 1, *b, 2]
    assert pair.special_tokens_mask == [int(i in (1, 2)) for i in pair.input_ids]
    assert tokenizer.decode([len(rows) + 5, 5 + 0xE6]) == "<|plamo:unk|>\ufffd"


@pytest.mark.parametrize("seed", range(3))
def test_kimi_equals_tiktoken(tmp_path, seed):
    ranks, rng = write_kimi(tmp_path, seed), random.Random(seed)
    tokenizer, peer = TikTokenTokenizer.from_pretrained(tmp_path), tiktoken_for(ranks)
    marked = f"a <|im_end|> b[PAD]<|reserved_token_{len(ranks) + 9}|>"
    assert len(tokenizer) == len(ranks) + 256
    for text in ["", marked, " " * 501 + "a", *(random_text(rng) for _ in range(500))]:
        ids = tokenizer.encode(text)
        assert ids == peer.encode(text, allowed_special="all"), repr(text)
        assert tokenizer.decode(ids) == text


def test_kimi_splits_words_by_its_own_pattern(tmp_path):
    write_kimi(tmp_path)
    split = TikTokenTokenizer.from_pretrained(tmp_path).backend_tokenizer.pre_tokenizer.pre_tokenize_str
    words = [" 中文", "の", "漢字", "camel", "Case'S", " HTTPServer", "123", "4", " 😀!\n", " ", " x"]
    text = "".join(words)
    assert [text[start:end] for _, (start, end) in split(text)] == [" ", "中文", *words[1:]]


@pytest.mark.once
def test_kimi_cuts_very_long_text(tmp_path):
    peer, tokenizer = tiktoken_for(write_kimi(tmp_path)), TikTokenTokenizer.from_pretrained(tmp_path)
    text = "a" + " " * 50_003 + "1" * 25_004 + "\n" + "1234567 " * 45_000
    want = []
    for start in range(0, len(text), 400_000):
        block, cuts, at = text[start : start + 400_000], [0], 0
        for _, run in itertools.groupby(block, str.isspace):
            end = at + len(list(run))
            cuts += range(at + 25_000, end, 25_000)
            at = end
        want += [i for a, b in zip(cuts, [*cuts[1:], None]) for i in peer.encode(block[a:b])]
    assert tokenizer.encode(text) == want != peer.encode(text)


@pytest.mark.parametrize(("write", "cls"), [(write_plamo, Plamo2Tokenizer), (write_kimi, TikTokenTokenizer)])
def test_padding_chat_and_new_tokens_survive_saving_and_pickling(tmp_path, write, cls):
    write(tmp_path)
    tokenizer = cls.from_pretrained(tmp_path, padding_side="left")
    size = len(tokenizer)
    tokenizer.add_tokens(["<new>"])
    texts, chat = ["aab 日本語<new>😀", "a"], [{"role": "user", "content": "中文"}]
    batch = tokenizer(texts, padding=True)
    assert size in batch.input_ids[0]
    assert (batch.input_ids[1][0], batch.attention_mask[1][0]) == (tokenizer.pad_token_id, 0)
    tokenizer.save_pretrained(tmp_path / "saved")
    assert "auto_map" not in json.loads((tmp_path / "saved" / "tokenizer_config.json").read_text())
    for copy in (cls.from_pretrained(tmp_path / "saved"), pickle.loads(pickle.dumps(tokenizer))):
        assert copy(texts, padding=True) == batch
        assert copy.decode(copy.apply_chat_template(chat).input_ids) == f"user: 中文{tokenizer.eos_token}\n"


def test_kimi_k3_chat(tmp_path):
    peer = tiktoken_for(write_kimi(tmp_path, markers=KIMI_K3_MARKERS), KIMI_K3_MARKERS)
    tokenizer = TikTokenTokenizer.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": "a<|sep|>"}, {"role": "assistant", "content": "b", "reasoning_content": "r"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert text.startswith('<|open|>message role="system" type="thinking-effort"<|sep|>')
    assert text.endswith(
        '`thinking_effort=max`.<|close|>message<|sep|><|end_of_msg|><|open|>message role="user"<|sep|>a<|sep|>'
        '<|close|>message<|sep|><|end_of_msg|><|open|>message role="assistant"<|sep|><|open|>think<|sep|>r'
        "<|close|>think<|sep|><|open|>response<|sep|>b<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"
        '<|open|>message role="assistant"<|sep|><|open|>think<|sep|>'
    )
    pieces = ["<|open|>", "message", " role", '="', "user", '"', "<|sep|>", "a<|sep|>", "<|close|>", "message"]
    pieces += ["<|sep|>", "<|end_of_msg|>"]
    want = [i for p in pieces for i in peer.encode(p, allowed_special={p}, disallowed_special=())]
    assert tokenizer.apply_chat_template(chat[:1], thinking=False).input_ids == want
    batch = tokenizer.apply_chat_template([chat[:1], chat], thinking=False, padding=True, return_tensors="pt")
    assert batch.input_ids[0][batch.attention_mask[0] == 1].tolist() == want
    with pytest.raises(ValueError, match="`documents`"):
        tokenizer.apply_chat_template(chat, documents=[{"text": "a"}])
    with pytest.raises(ValueError, match="follows no call"):
        tokenizer.apply_chat_template([{"role": "tool", "content": "4"}])


def test_kimi_k3_chat_drops_blank_reasoning_and_trims_no_other(tmp_path):
    write_kimi(tmp_path, markers=KIMI_K3_MARKERS)
    tokenizer = TikTokenTokenizer.from_pretrained(tmp_path)

    def ids(options=None, **reasoning):
        return tokenizer.apply_chat_template([{"role": "assistant", "content": "b", **reasoning}], **options or {})

    assert ids(reasoning_content=" \n\t") == ids(reasoning="\u3000") == ids()
    assert "<|sep|> r\n<|close|>think" in tokenizer.decode(ids(reasoning_content=" r\n").input_ids)
    assert ids({"enable_thinking": False}) == ids({"thinking": False}) != ids()


@pytest.mark.parametrize(("write", "cls"), [(write_plamo, Plamo2Tokenizer), (write_kimi, TikTokenTokenizer)])
def test_vocabulary_files_as_windows_saves_them_and_damaged(tmp_path, write, cls):
    write(tmp_path)
    path, text = tmp_path / cls.vocab_files_names["vocab_file"], random_text(random.Random(1))
    clean, want = path.read_bytes(), cls.from_pretrained(tmp_path).encode(text)
    path.write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n") + b"\r\n")
    assert cls.from_pretrained(tmp_path).encode(text) == want
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for damaged, message in [(pointer, "git lfs pull"), (clean + b"[x", "Line"), (clean.split(b"\n", 9)[9], "byte")]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"(?=.*{re.escape(path.name)}).*{message}"):
            cls.from_pretrained(tmp_path)
    path.unlink()
    with pytest.raises(ValueError, match=f"has no {path.name}"):
        cls.from_pretrained(tmp_path)
