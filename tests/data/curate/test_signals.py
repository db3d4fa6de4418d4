import random
import string
import time
from collections import Counter

import numpy as np
import pytest

from rayapp.data.curate.documents import Batch, Document
from rayapp.data.curate.language import Language, OtherLanguage, known_languages
from rayapp.data.curate.minhash import MinHash
from rayapp.data.curate.quality import GopherQuality
from rayapp.data.curate.repetition import WordRepetition
from rayapp.data.curate.words import Words
from rayapp.data.read.rewriting import Rewriting
from tests.crawls import CHINESE, GERMAN, THAI, page


def batch(texts):
    return Batch(None, [Document(one, one, one, one) for one in texts], [], [])


def hashes(text, **options):
    return Words([text], **options).runs(1)[1].tolist()


def test_words_have_no_case_punctuation_or_invisible_characters():
    assert hashes("Don’t STOP — the ﬁne café, Straße!") == hashes(
        "dont stop the fine cafe\u0301 stra\u00adsse"
    )
    assert hashes("well-known,fact", punctuation_separates=True) == hashes("well known fact")
    assert Words(["", "...", "a b", "你好 world", "😀"]).counts.tolist() == [0, 0, 2, 3, 0]
    assert len(THAI) / 8 < Words([THAI]).counts[0] < len(THAI) / 2


def test_quality_signals():
    text = "# The cat , the 12 dogs | and...\n- with 3.5 mice…\n\n* end"
    found = {name: values[1] for name, values in GopherQuality()(batch(["other", text, ""])).items()}
    expected = {"mean_word_length": 31 / 10, "hash_ratio": 0.1, "ellipsis_ratio": 0.2, "stop_words": 3}
    expected |= {"bullet_lines": 2 / 3, "ellipsis_lines": 2 / 3, "alphabetic_words": 8 / 13}
    assert found == pytest.approx(expected)


def repetition_by_loops(text):
    words, found = text.split(), {}
    for n in range(2, 11):
        runs = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
        if n < 5:
            count, size = max(
                ((c, len(" ".join(run))) for run, c in Counter(runs).items() if c > 1), default=(0, 0)
            )
            found[f"top_{n}gram"] = count * size / max(1, len(text))
        else:
            covered = {
                at for start, run in enumerate(runs) if run in runs[:start] for at in range(start, start + n)
            }
            found[f"duplicate_{n}grams"] = sum(len(words[at]) for at in covered) / max(1, len(text))
    return found


def test_repetition_equals_plain_loops_and_ignores_the_other_texts():
    rng = random.Random(0)
    texts = [
        " ".join(rng.choices(["a", "bc", "def"][: rng.randint(1, 3)], k=rng.randint(0, 120)))
        for _ in range(80)
    ]
    found = WordRepetition()(batch(texts))
    assert found["duplicate_10grams"].max() > 0.3
    for index, text in enumerate(texts):
        assert {name: one[index] for name, one in found.items()} == pytest.approx(repetition_by_loops(text))


@pytest.mark.parametrize("changed", [1, 3, 5, 8, 20])
def test_minhash_finds_copies_at_the_rate_of_theory(changed):
    """Each changed word is in five of a text's 200 runs."""
    rng, count = random.Random(changed), 600
    texts = [[f"w{rng.getrandbits(30)}" for _ in range(204)] for _ in range(count)]
    places = range(5, 5 + 9 * changed, 9)
    copies = [[f"x{word}" if place in places else word for place, word in enumerate(text)] for text in texts]
    first, second = (
        np.stack(list(MinHash(5, 14, 8)(batch(list(map(" ".join, one)))).values())) for one in (texts, copies)
    )
    expected = 1 - (1 - ((200 - 5 * changed) / (200 + 5 * changed)) ** 8) ** 14
    margin = 3.5 * (expected * (1 - expected) / count) ** 0.5 + 1 / count
    assert (first == second).any(axis=0).mean() == pytest.approx(expected, abs=margin)


def test_short_and_wordless_texts_are_alike_only_if_equal():
    keys = MinHash(5, 14, 8)(batch(["yes", "no", "😀", "😢", "1 2", "3 4", "yes ", "😀"]))["band_0"].tolist()
    assert len(set(keys[:6])) == 6 and keys[6:] == [keys[0], keys[2]]


def test_spaces_tell_runs_apart():
    first, second = MinHash(5, 14, 8)(batch(["What is 11 + 2 ? 13", "What is 1 + 12 ? 13"]))["band_0"]
    assert first != second


def test_languages():
    rng = random.Random(0)
    gibberish = [
        " ".join("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(80)) for _ in range(20)
    ]
    menu = "Home | About us | Contact | Log in to your account | Privacy policy\n" * 3
    texts = [page(0), page(0).upper(), "a\x00b\n\x85" + page(1), GERMAN, menu + GERMAN * 3, CHINESE, THAI]
    assert Language()(batch(texts))["language"] == ["en", "en", "en", "de", "de", "zh", "th"]
    assert OtherLanguage()(batch(texts))["other_language"].tolist() == [False] * 3 + [True] * 4
    assert not OtherLanguage()(batch(gibberish))["other_language"].any()
    assert len(known_languages()) == 176


REDACTING = Rewriting(redact=("email", "ip", "phone"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Write to jane.o'neil+x@mail.example.co.uk.", "Write to <EMAIL>."),
        ("<a@b.io>, 'jörg@müller.de'", "<<EMAIL>>, '<EMAIL>'"),
        ("请联系bob@example.com获取", "请联系<EMAIL>获取"),
        (r'{"to": "x\nbob@example.com\n10.0.0.1"}', r'{"to": "x\n<EMAIL>\n<IP>"}'),
        (
            "(415) 555-2671, 415-555-2671, 415.555.2671 or 1-800-555-0199.",
            "<PHONE>, <PHONE>, <PHONE> or <PHONE>.",
        ),
        (
            "+44 20 7946 0958; +1 (415) 555-2671; +4915112345678; 020 7946 0958",
            "<PHONE>; <PHONE>; <PHONE>; <PHONE>",
        ),
        ("Fax +49 30 1234567 10115 Berlin, 06.12.34.56.78", "Fax <PHONE> 10115 Berlin, <PHONE>"),
        (
            "415-555-2671,415\u2013555\u20132672x12 or 020\u00a07946\u00a00958",
            "<PHONE>,<PHONE>x12 or <PHONE>",
        ),
        ("IP:2001:db8::1", "IP:<IP>"),
        ("电话+86 138 0013 8000。", "电话<PHONE>。"),
        ("From 192.168.0.1:8080 and 8.8.8.8.", "From <IP>:8080 and <IP>."),
        (
            "2001:db8::1, fe80::1ff:fe23:4567:890a and 2001:0db8:85a3:0:0:8a2e:0370:7334",
            "<IP>, <IP> and <IP>",
        ),
    ],
)
def test_redaction(text, expected):
    assert REDACTING.text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "On 2024-01-15 at 12:30:45, or 01-02-2024 10:15, in 1990-1995. On 01-02-2024 10 people came",
        "1,234,567,890 or 3.14159265358 or +0.123456789012 or +12.3456789012 or 4155552671",
        "version 1.2.3.4, v1.2.3.4, 1.2.3.4.5, 999.1.1.1 and ISBN 978-0-306-40615-7",
        "a[1::2], std::add, @user, icon@2x.png, react@18.2.0 and x @ y.T",
    ],
)
def test_what_only_looks_personal_stays(text):
    assert REDACTING.text(text) == text


def test_no_text_makes_rewriting_backtrack():
    began = time.process_time()
    for part in ("a", "a@", "1.", "1-", "+1 ", "a.", ":", "[1", "0 "):
        Rewriting((True, 3, 10**9), REDACTING.redact).text("Some words @" + part * 30_000 + ".")
    assert time.process_time() - began < 30  # With the square of the length, it would be minutes.


def test_c4_removes_lines():
    lines = [
        "Home",
        "This line is kept.[1]",
        "No mark at the end",
        "Too short.",
        "It trails off...",
        "Enable JavaScript to go on.",
    ]
    lines += [
        "We use cookies on this site.",
        f"One {'x' * 1001} word.",
        "She said “this is kept too.”",
        "这一行也保留。",
        THAI,
    ]
    kept = Rewriting((True, 3, 1000)).text("\r\n".join(lines))
    assert kept.split("\n") == ["This line is kept.", *lines[-3:]]
