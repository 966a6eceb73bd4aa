import itertools

import jax
import numpy as np
import pytest
from support import is_qarray, normal

import jaxq
from jaxq import Rule
from jaxq._models.plan import best_choices

pytestmark = pytest.mark.unoptimized

FORMATS = ["int3-g32-bf16", "int4-g32-bf16", "int5-g32-bf16"]
PARAMS = {
    name: {"kernel": normal(40, 16, seed=seed), "bias": normal(16)}
    for seed, name in enumerate(["faint", "loud[0]"])
}


def model(p, x):
    return 0.01 * x @ p["faint"]["kernel"] + 0.3 * x @ p["loud[0]"]["kernel"]


def plan(bits, tree=PARAMS, **options):
    return jaxq.plan(tree, bits_per_weight=bits, formats=FORMATS, scaling=None, **options)


def bits_of(rules, tree=PARAMS):
    leaves = jax.tree.leaves(jaxq.quantize_tree(tree, rules), is_leaf=is_qarray)
    quantized = list(filter(is_qarray, leaves))
    assert len(quantized) == 2
    return 8 * sum(q.nbytes for q in quantized) / sum(q.size for q in quantized)


@pytest.mark.parametrize(("budget", "spent"), [(3.8, 3.8), (4.5, 4.3), (4.799, 4.3), (16, 5.8)])
def test_the_budget_counts_scales_and_short_blocks(budget, spent):
    assert bits_of(plan(budget)) == pytest.approx(spent)


def test_bits_go_where_the_output_is_sensitive():
    calibration = jaxq.calibrate(model, PARAMS, [normal(32, 40)], progress=False)
    assert [str(rule.format) for rule in plan(4.9, calibration=calibration)] == FORMATS[::2]


def test_a_weight_that_saw_no_data_is_not_starved():
    calibration = jaxq.calibrate(
        lambda p, x: x @ p["faint"]["kernel"], PARAMS, [normal(32, 40)], progress=False
    )
    with pytest.warns(UserWarning, match="saw no data.*loud"):
        rules = plan(4.9, calibration=calibration)
    assert [str(rule.format) for rule in rules] == [FORMATS[1]] * 2


def test_given_rules_come_first_and_count():
    made = Rule("faint/*", "int6-g32-bf16")
    rules = plan(5.4, rules=[made])
    assert rules[0] == made and str(rules[1].format) == FORMATS[0]
    assert bits_of(rules) <= 5.4


def test_choices_are_near_the_best_and_beat_any_single_format():
    rng = np.random.default_rng(0)
    for _ in range(30):
        sizes = rng.integers(1, 9, (5, 1)) * np.array([3, 4, 6])
        losses = np.exp(rng.normal(size=(5, 1))) * 4.0 ** -np.array([3, 4, 6])
        budget, items = sizes[:, 1].sum(), np.arange(5)
        every = np.array(list(itertools.product(range(3), repeat=5)))
        best = losses[items, every].sum(1)[sizes[items, every].sum(1) <= budget].min()
        choices = best_choices(sizes, losses, budget)
        assert sizes[items, choices].sum() <= budget
        assert losses[items, choices].sum() <= min(losses[:, 1].sum(), 1.3 * best)


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"too few.* take 3\.8"):
        plan(3.5)
    with pytest.raises(ValueError, match="positive number"):
        plan(float("nan"))
    with pytest.raises(ValueError, match="no float weight"):
        plan(4, {"bias": normal(4)})
    with pytest.raises(ValueError, match="'kernel' holds NaN"):
        plan(8, {"kernel": normal(40, 16) * np.nan})
    labels = jaxq.calibrate(lambda p, x: model(p, x).argmax(), PARAMS, [normal(40)], progress=False)
    with pytest.raises(ValueError, match="returns no floats"):
        plan(4.9, calibration=labels)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rules_survive_a_file_and_an_editor(tmp_path, encoding):
    path = tmp_path / "rules.json"
    rules = [Rule('é"*', None), Rule("a", "mxfp4", axis=(0, 1), scaling="mse"), jaxq.Format("int8")]
    jaxq.save_rules(path, rules)
    path.write_text(path.read_text().replace("\\u00e9", "é"), encoding, newline="\r\n")
    assert jaxq.load_rules(path) == rules


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expecting value"),
        ("{}", "not a JSON list"),
        ('["int9"]', "unknown format"),
        ('[{"pattern": "a", "fromat": "int8"}]', "fromat"),
        ("[" * 100_000, "recursion"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_rules_file_is_named(tmp_path, text, message):
    (tmp_path / "rules.json").write_text(text)
    with pytest.raises(ValueError, match=rf"rules\.json: .*{message}"):
        jaxq.load_rules(tmp_path / "rules.json")


def test_a_stack_counts_as_its_layers_do():
    """A layer with large weights must not hide those beside it."""
    layers = [normal(64, 32, seed=i) ** 3 for i in range(4)] + [1000 * np.sign(normal(64, 32))]
    tree = {"stack": {"kernel": np.stack(layers)}, "other": {"kernel": normal(64, 160)}}
    rules = jaxq.plan(tree, 6.5, ["int4", "int8"], scaling=None)
    assert {r.pattern: str(r.format) for r in rules} == {
        "stack/kernel": "int8",
        "other/kernel": "int4",
    }


@pytest.mark.thorough
def test_it_chooses_among_tables_and_rotations():
    clustered, spiky = np.float32([-1, 0.01, 0.02, 0.3])[np.arange(2048) % 4], normal(64, 32)
    spiky[::64] *= 30
    tree = {"a": {"kernel": clustered.reshape(32, 64).T}, "b": {"kernel": spiky}}
    rules = jaxq.plan(tree, 3.5, ["int4-bf16", "lut2-tensor", "int4-bf16-h64"], scaling=None)
    assert [str(rule.format) for rule in rules] == ["lut2-tensor", "int4-bf16-h64"]


def test_one_format_needs_no_list():
    (rule,) = jaxq.plan({"kernel": normal(64, 8)}, 9, jaxq.Format.parse("int8"), scaling=None)
    assert str(rule.format) == "int8"
