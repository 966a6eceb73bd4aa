"""Rules files, as people write them."""

import json

import pytest

import jaxq
from jaxq import Rule


def test_values_in_any_case_and_none(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    entries = [
        {"pattern": "*/Head/*", "format": "None"},
        {"pattern": "a", "format": "INT4", "scaling": "MSE", "rounding": "Stochastic"},
        {"pattern": "b", "format": "int8", "axis": [0, -1], "rounding": None},
        "none",
    ]
    (tmp_path / "rules.json").write_text(json.dumps(entries))
    expected = [
        Rule("*/Head/*", None),
        Rule("a", "int4", scaling="mse", rounding="stochastic"),
        Rule("b", "int8", axis=(0, -1)),
        Rule("*", None),
    ]
    assert jaxq.load_rules("~/rules.json") == expected
    jaxq.save_rules("~/copy.json", expected)
    assert jaxq.load_rules(tmp_path / "copy.json") == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(
            (f'"format": "int8", "axis": {axis}', "axis is an integer or a list of them")
            for axis in ('"1"', '"n/a"', "1.0", "true", '[0, "1"]', "[[0]]", "{}")
        ),
        ('"format": 8', "a format is a Format or a string"),
        ('"format": "int8", "scaling": "best"', "choose from range, mse"),
        ('"format": "int8", "rounding": [1]', "unknown rounding"),
        ('"format": "int8", "axes": 0', "'axes'; choose from pattern, format, axis, scaling"),
        ('"format": "int8", "format": "int4"', "the key 'format' twice"),
        ('"axis": 0', "lacks the key 'format'"),
    ],
)
def test_an_error_names_the_rule(tmp_path, fields, message):
    (tmp_path / "rules.json").write_text(f'["int8", {{"pattern": "mlp", {fields}}}]')
    with pytest.raises(ValueError, match=f"rule 'mlp'.*{message}"):
        jaxq.load_rules(tmp_path / "rules.json")
