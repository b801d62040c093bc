"""Small made-up vocabularies in the publishers' file formats."""

import base64
import json
import random

ALPHABET = "aab AB  \n\r\t'sStre0123.,!<>|日本語のはカナ中文汉字é\u0301😀👨‍👩　\x1c"
PLAMO_MARKERS = [f"<|plamo:{name}|>" for name in ("unk", "bos", "eos", "pad", "op")]
KIMI_LINEAR_MARKERS = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 17: "<|im_middle|>", 255: "[PAD]"}
KIMI_K3_MARKERS = {1: "[EOS]", 2: "<|end_of_msg|>", 3: "<|open|>", 4: "<|close|>", 5: "<|sep|>", 255: "[PAD]"}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"


def random_text(rng, longest=40):
    """Japanese, Chinese, emoji, unseen characters and runs of one character, where ties are likely."""
    characters = ALPHABET + "Ω\U00020bb7"
    return "".join(rng.choice(characters) * rng.choice([1, 1, 1, 2, 3, 13]) for _ in range(rng.randrange(longest)))


def write_plamo(folder, seed=0):
    """Returns the rows. Scores are few so that splits tie, and some lie at and below the fallback's."""
    rng = random.Random(seed)
    pieces = {random_text(rng, 4)[:6] for _ in range(500)} | {" " * 2, " " * 4, "\u2028"} | set(ALPHABET[::2])
    pieces = sorted(piece for piece in pieces if piece and "Ω" not in piece)
    rows = [[marker, 0.0, "CONTROL"] for marker in PLAMO_MARKERS]
    rows += [[f"<0x{byte:02X}>", 0.0, "BYTE"] for byte in range(256)]
    rows += [[p, rng.choice([-1.0, -1.0, -2.0, -3.00004, -1000.0, -1500.0]), "NORMAL", {}] for p in pieces]
    folder.mkdir(exist_ok=True)
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (folder / "tokenizer.jsonl").write_text(lines, encoding="utf-8")
    settings = {
        "tokenizer_class": "Plamo2Tokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_plamo.Plamo2Tokenizer", None]},
        "added_tokens_decoder": {i: {"content": text, "special": True} for i, text in enumerate(PLAMO_MARKERS)},
        "add_bos_token": True,
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return rows


def write_kimi(folder, seed=0, markers=KIMI_LINEAR_MARKERS):
    """Returns the ranks. They are shuffled, so a token may outrank its parts or be reachable only whole."""
    rng = random.Random(seed)
    texts = [random_text(rng, 4).encode() for _ in range(150)]
    tokens = sorted({text[i : i + n] for text in texts for n in range(2, 7) for i in range(0, len(text) - n, 2)})
    tokens = [bytes([byte]) for byte in range(256)] + rng.sample(tokens, len(tokens))
    folder.mkdir(exist_ok=True)
    lines = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(lines)
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            len(tokens) + offset: {"content": text, "special": text != "<|sep|>", "normalized": False}
            for offset, text in markers.items()
        },
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if markers is KIMI_LINEAR_MARKERS:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    return {token: rank for rank, token in enumerate(tokens)}


def write_tokenizer_json(folder, declared, own_pattern=False):
    """A byte-level BPE, as the other three families ship, under the class name that their publishers declare.

    With `own_pattern` it splits numbers into threes, as Phi's does and GPT2Tokenizer does not.
    """
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"])
    backend.train_from_iterator([ALPHABET * 3, *["34", "34", "123"] * 9 * own_pattern], trainer)
    if own_pattern:
        split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s+"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.save(str(folder / "tokenizer.json"))
    markers = dict.fromkeys(["eos_token", "pad_token"], "<|endoftext|>")
    settings = {"tokenizer_class": declared, "chat_template": TEMPLATE, **markers}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return backend
