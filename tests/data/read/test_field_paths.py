import pytest

from rayapp.data.read.field_paths import first_steps, value_at

RECORD = {
    "a": {"b": "nested", "c.d": "dot inside", "list": [{"x": 0}, {"x": 1}]},
    "a.b": "dot",
    "a.list": None,
    " Cell": '{"truth": "4"}',
    "cell2": "no JSON",
}


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("a.b", "dot"),
        ("a.c.d", "dot inside"),
        ("a.list.0.x", 0),
        ("a.list.-1.x", 1),
        ("a.list.2.x", None),
        ("a.list.x", None),
        ("a.b.c", None),
        ("cell.TRUTH", "4"),
        ("cell2.truth", None),
        ("a.", None),
        ("", None),
    ],
)
def test_a_path_leads_to_its_value_or_to_none(path, expected):
    assert value_at(RECORD, path) == expected


def test_the_longest_key_comes_first():
    assert list(first_steps(["a", "A.b", "c"], "a.b")) == [("A.b", None), ("a", "b")]
