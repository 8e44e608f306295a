"""Metrics, the programs of pass@k, and the statistics."""

import itertools
import time
from fractions import Fraction

import numpy as np
import psutil
import pytest

from sft_app.data.formats.code_tasks import code_task
from sft_app.evaluation import matching, programs, statistics

HUMANEVAL = {
    "prompt": 'import math\n\n\ndef root(x):\n    """The square root."""\n',
    "canonical_solution": "    return math.sqrt(x)\n",
    "test": "def check(candidate):\n    assert candidate(9) == 3\n",
    "entry_point": "root",
}
MBPP = {"text": "Halve it.", "code": "def half(x):\r\n\treturn x / 2", "test_list": ["assert half(4) == 2"]}
WITH_A_CLASS = """
import dataclasses, pickle
@dataclasses.dataclass
class Half:
    value: "float"
def half(x):
    return pickle.loads(pickle.dumps(Half(x / 2))).value
"""


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 and 4 make 7.", 7),
        ("It costs $1,250.50", 1250.5),
        ("#### -12\nChecked 3 times", -12),
        ("\\boxed{\\frac{1}{4}} of 8", Fraction(1, 4)),
        ("pages 10-12", 12),
        ("#### Step 1: add\n#### 2. Check\nIt is 18.", 18),
        ("\\boxed{1{,}000}", 1000),
        ("#### 18 km/h, in all.", 18),
        ("It is 25 m^2.", 25),
        ("\\boxed{x = -\\dfrac12}", Fraction(-1, 2)),
        ("\\boxed{2\\frac{1}{2}}", 2.5),
        ("\\boxed{\\$5.50}", 5.5),
        ("\\boxed{30^\\circ}", 30),
        ("\\boxed{12 \\text{ cm}^2}", 12),
        ("As 2^3 is 8, it is 16.", 16),
        ("<think>5</think>I do not know", None),
    ],
)
def test_the_final_number(text, number):
    assert matching.final_number(text) == number


@pytest.mark.parametrize(
    "formula", ["2\\sqrt{3}", "2\\pi", "2^{3}", "2x", "(2, 3)", "2:3", "2+3i", "\\frac{2}{\\sqrt{3}}", "2 \\times 10^3"]
)
def test_a_formula_equals_itself_and_none_of_its_numbers(formula):
    value = matching.final_number(f"So \\boxed{{{formula}}}, in 3 steps")
    assert value not in (None, 2, 3)
    assert value == matching.final_number(f"\\boxed{{ {formula.replace(' ', '')} }}")


def test_a_formula_needs_no_box():
    texts = ["\\boxed{2\\sqrt{3}}", "#### 2\\sqrt3", "After 5 steps it is $2\\sqrt{3}$."]
    assert {matching.final_number(text) for text in texts} == {"2\\sqrt{3}"}


def test_valid_json():
    texts = ['{"a": [1]}', '<think>so</think> "x"', "{'a': 1}", '{"a": NaN}', '{"a": 1} Done.', ""]
    assert [matching.is_json(text) for text in texts] == [True, True, False, False, False, False]


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "find", "arguments": {"n": 2, "city": "Oslo"}}\n</tool_call>',
        '{"name": "find", "parameters": {"city": "Oslo", "n": 2}}',
        '[TOOL_CALLS]find[ARGS]{"city": "Oslo", "n": 2}',
        'to=functions.find<|channel|>commentary json<|message|>{"city": "Oslo", "n": 2}',
        "<function=find>\n<parameter=city>\nOslo\n</parameter>\n<parameter=n>\n2\n</parameter>\n</function>",
    ],
)
def test_a_tool_call_in_each_notation(text):
    assert matching.tool_calls(text) == [("find", {"city": "Oslo", "n": 2})]


@pytest.mark.parametrize(
    ("row", "answer", "is_right"),
    [
        (HUMANEVAL, "    return math.sqrt(x)", True),
        (HUMANEVAL, "Run\n```sh\nls\n```\n```python\ndef root(x):\n    return math.sqrt(x)\n```\nDone.", True),
        (HUMANEVAL, "```python\ndef root(x):\n    return x\n```", False),
        (HUMANEVAL, "", False),
        (MBPP, "```\ndef half(x): return x / 2\nif __name__ == '__main__': input()", True),
        (HUMANEVAL, "from __future__ import annotations\ndef root(x: Any):\n    return math.sqrt(x)", True),
        (MBPP, WITH_A_CLASS, True),
        (MBPP, "import sys; sys.exit(0)", False),
    ],
)
def test_the_code_of_an_answer_is_run_against_the_tests(row, answer, is_right):
    program = programs.program_for(code_task(row)[0], answer)
    assert programs.passes(program, seconds=20, memory_mib=512) == is_right


@pytest.mark.parametrize(
    "accident", ["while True: pass", "hog = bytearray(2**30)", "for _ in range(10**4): print('x' * 10**3)"]
)
def test_a_runaway_program_fails_and_leaves_no_process(tmp_path, accident):
    start = f"import subprocess\nopen({str(tmp_path / 'id')!r}, 'w').write(str(subprocess.Popen(['sleep', '30']).pid))"
    assert not programs.passes(f"{start}\n{accident}", seconds=1.5, memory_mib=256)

    def is_running():
        try:
            return psutil.Process(int((tmp_path / "id").read_text())).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert any(not is_running() or time.sleep(0.1) for _ in range(50))


def test_a_program_has_an_empty_folder_and_none_of_the_environment(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "dummy")
    program = "import os\nassert 'HF_TOKEN' not in os.environ and sorted(os.listdir()) == ['output', 'program.py']"
    assert programs.passes(program, seconds=20, memory_mib=256)


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for passed, k in itertools.product(range(7), range(1, 7)):
        subsets = [min(drawn) < passed for drawn in itertools.combinations(range(6), k)]
        assert statistics.pass_at_k(6, passed, k) == pytest.approx(np.mean(subsets))


def test_intervals_hold_the_truth_19_times_in_20():
    rng = np.random.default_rng(0)
    shares = [statistics.mean_of((rng.random(80) < 0.2).tolist()) for _ in range(600)]
    sizes = rng.integers(5, 50, (600, 12))
    losses = [statistics.ratio_of((size * rng.normal(0.2, 1, 12)).tolist(), size.tolist()) for size in sizes]
    for figures in (shares, losses):
        assert 0.92 < np.mean([figure.low < 0.2 < figure.high for figure in figures]) < 0.98


def test_an_interval_is_negative_only_where_a_row_is():
    assert statistics.ratio_of([0.01, 0.0, 6.0], [10, 10, 10]).low == 0
    assert statistics.ratio_of([-0.01, 0.0, 6.0], [10, 10, 10]).low < 0


@pytest.mark.parametrize("differences", [[1] * 7 + [-1, 0, 0], [0.3, 0.1, -0.2, 0.5, 0.4, 0.25, -0.05, 0.6]])
def test_the_paired_test_equals_counting_all_signs(differences):
    sums = np.array(list(itertools.product((-1, 1), repeat=len(differences)))) @ differences
    exact = np.mean(np.abs(sums) >= abs(sum(differences)) - 1e-9)
    assert statistics.paired_p_value(differences) == pytest.approx(exact, abs=0.008)
