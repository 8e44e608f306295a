"""The functions of `evaluate.metrics`, which score a model's answers to a question."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from statistics import fmean
from typing import Any

from sft_app.config.reporting import EvaluateConfig
from sft_app.config.slots import TARGET, build_function
from sft_app.data.formats.code_tasks import code_task
from sft_app.data.values import normal_name
from sft_app.errors import InputError
from sft_app.evaluation import matching, programs
from sft_app.evaluation.statistics import pass_at_k

# `prompt`, `reference`, `answer`, `stopped`, `id`, `domain`, and `row`: the columns of the data.
Attempt = dict[str, Any]
Metric = Callable[[Attempt], Any]  # None where it does not apply
PASS_AT_K, TOOL_CALL = "pass_at_k", "tool_call"


def exact_match(attempt: Attempt) -> bool:
    """An answer that was cut off might have gone on to say anything."""
    return bool(attempt["stopped"] and attempt["answer"].strip() == attempt["reference"].strip())


def final_number(attempt: Attempt) -> bool | None:
    wanted = matching.final_number(attempt["reference"])
    return None if wanted is None else attempt["stopped"] and matching.final_number(attempt["answer"]) == wanted


def valid_json(attempt: Attempt) -> bool:
    return attempt["stopped"] and matching.is_json(attempt["answer"])


def tool_call(attempt: Attempt) -> bool | None:
    wanted = matching.tool_calls(attempt["reference"])
    return matching.tool_calls(attempt["answer"]) == wanted if wanted else None


class Metrics:
    def __init__(self, options: EvaluateConfig) -> None:
        self._options = options
        self.processes = 1  # programs that run at once. With more than this rank's cores, correct ones would time out
        shipped = {metric.__name__: metric for metric in (exact_match, final_number, valid_json, tool_call)}
        self.functions: dict[str, Metric] = {"exact_match": exact_match, "stop_rate": itemgetter("stopped")}
        for entry in options.metrics:
            if isinstance(entry, dict):
                name = str(entry.get(TARGET)).rpartition(".")[2]
                while name in (*self.functions, *shipped, "loss", PASS_AT_K):
                    name += "+"
                self.functions[name] = build_function("evaluate.metrics", entry)
            else:
                self.functions[entry] = self._passes if entry == PASS_AT_K else shipped[entry]
        self.needs_rows = any(isinstance(entry, dict) or entry == PASS_AT_K for entry in options.metrics)
        if PASS_AT_K in self.functions and not options.allow_code_execution:
            raise InputError(
                "pass_at_k runs code that the model writes, with your user's rights. Use a container or a machine that "
                "holds nothing of value, and add evaluate.allow_code_execution=true to the command."
            )
        if not options.max_new_tokens and options.metrics not in ([], ["exact_match"]):
            raise InputError("evaluate.metrics judges answers, and evaluate.max_new_tokens=0 makes none. Raise it.")

    def require_applicable(self, references: Sequence[Attempt]) -> None:
        """Refuses a metric that applies to no row, before any answer is generated."""
        needs = {
            "final_number": ("a number in its answer", final_number),
            TOOL_CALL: ("a tool call in a notation that is known", tool_call),
            PASS_AT_K: ("the tests of HumanEval (test, entry_point) or MBPP (test_list)", _task),
        }
        for name, (what, function) in needs.items():
            if name in self.functions and all(function(attempt) is None for attempt in references):
                raise InputError(
                    f"evaluate.metrics has {name}, and no row has {what}. Take it out, or check data.path."
                )

    def score(self, name: str, questions: Sequence[Sequence[Attempt]]) -> dict[str, dict[str, float]]:
        """The scores by metric name, then by question id. `questions` has a list of attempts for each question."""
        attempts = [attempt for group in questions for attempt in group]
        with ThreadPoolExecutor(self.processes if name == PASS_AT_K else 1) as pool:
            results = iter(list(pool.map(lambda attempt: self._value(name, attempt), attempts)))
        by_id = {group[0]["id"]: [next(results) for _ in group] for group in questions}
        found = {key: known for key, values in by_id.items() if (known := [one for one in values if one is not None])}
        if name != PASS_AT_K:
            return {name: {key: fmean(values) for key, values in found.items()}}
        return {
            f"pass@{k}": {key: pass_at_k(len(values), int(sum(values)), k) for key, values in found.items()}
            for k in self._options.k
        }

    def _value(self, name: str, attempt: Attempt) -> float | None:
        try:
            value = self.functions[name](attempt)
            if value is None or math.isfinite(value := float(value)):
                return value  # type: ignore[no-any-return]
            raise ValueError(f"it returned {value}")
        except Exception as error:  # it may be the user's code
            raise InputError(
                f"The metric {name} failed on {attempt['id']}: {type(error).__name__}: {error}. "
                "It has to return a number, true or false, or None."
            ) from error

    def _passes(self, attempt: Attempt) -> bool | None:
        if (task := _task(attempt)) is None:
            return None
        program, options = programs.program_for(task, attempt["answer"]), self._options
        return programs.passes(program, seconds=options.timeout_seconds, memory_mib=options.memory_mib)


def _task(attempt: Attempt) -> Any:
    found = code_task({normal_name(name): value for name, value in attempt["row"].items() if value is not None})
    return found and found[0]
