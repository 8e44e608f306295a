"""HumanEval and MBPP as they are published: a task, a solution, and tests."""

from dataclasses import dataclass
from typing import Any

from sft_app.data.formats.interface import Columns, Format, as_list
from sft_app.data.values import as_text


@dataclass(frozen=True)
class CodeTask:
    question: str
    solution: str
    tests: str
    opening: str = ""  # HumanEval's start of the function
    entry_point: str = ""


def code_task(row: Columns) -> tuple[CodeTask, tuple[str, ...]] | None:
    """The task, and the columns that it is made of."""

    def text(value: Any) -> str:
        return as_text(value, "a column of the task").replace("\r\n", "\n")

    def lines(name: str) -> str:
        return "\n".join(map(text, as_list(row.get(name), f"column '{name}'")))

    names: tuple[str, ...] = ("prompt", "canonical_solution", "test", "entry_point")
    if row.keys() >= set(names):
        opening, body, test, name = (text(row[name]) for name in names)
        question = f"Complete this Python function.\n```python\n{opening.strip()}\n```"
        return CodeTask(question, (opening + body).strip(), f"{test}\ncheck({name})", opening, name), names
    if row.keys() >= {"test_list", "code"} and (asked := "text" if "text" in row else "prompt") in row:
        # The tests belong in the question, since only they name the function.
        question = f"{text(row[asked]).strip()}\nYour code should pass these tests:\n{lines('test_list')}"
        tests = "\n".join([lines("test_imports"), text(row.get("test_setup_code")), lines("test_list")])
        names = (asked, "code", "test_list", "test_imports", "test_setup_code", "challenge_test_list")
        return CodeTask(question, text(row["code"]).strip(), tests), names
    return None


def _row(row: Columns) -> None:
    if "messages" not in row and (found := code_task(row)):
        task, names = found
        for name in names:
            row.pop(name, None)
        answer = f"```python\n{task.solution}\n```"
        row["messages"] = [{"role": "user", "content": task.question}, {"role": "assistant", "content": answer}]


FORMAT = Format(columns=("canonical_solution", "test_list"), row=_row, harmless=("task_id",))
