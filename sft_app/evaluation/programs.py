"""Runs a model's code against a task's tests. The limits stop accidents. They are no security boundary."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from sft_app.data.formats.code_tasks import CodeTask

_OUTPUT_BYTES = 2**20  # also for each file that the program writes
_BLOCK = re.compile(r"```[ \t]*([\w+-]*)[^\n]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)
_FUTURE = re.compile(r"^from __future__ import [\w ,]+\n", re.MULTILINE)
# The runner creates the folder `proof` after the tests, since a program may exit with 0 before they have run.
_RUNNER = """
import os, resource, signal, sys, types
seconds, memory, output = map(int, sys.argv[1:4])
for limit, value in ((resource.RLIMIT_CPU, seconds), (resource.RLIMIT_FSIZE, output), (resource.RLIMIT_CORE, 0)):
    resource.setrlimit(limit, (value, value))
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
signal.alarm(seconds)
proof, create = sys.argv[4], os.mkdir
del sys.argv[1:]
# dataclasses, pickle and typing look a class's module up by its name.
module = sys.modules["program"] = types.ModuleType("program")
module.__file__ = os.path.abspath("program.py")
exec(compile(open("program.py", encoding="utf-8").read(), "program.py", "exec"), vars(module))
create(proof)
os._exit(0)
"""


def code_in(answer: str, entry_point: str = "") -> str:
    """The first Python block that defines `entry_point`, or else the first Python block, or else the whole answer."""
    text = answer.rpartition("</think>")[2]
    blocks = [code for language, code in _BLOCK.findall(text) if language.lower() in ("", "py", "python", "python3")]
    return next((code for code in blocks if f"def {entry_point}" in code), blocks[0] if blocks else text)


def program_for(task: CodeTask, answer: str) -> str:
    code = code_in(answer, task.entry_point)
    is_body = task.opening and not re.search(rf"^def {re.escape(task.entry_point)}\b", code, re.MULTILINE)
    # A whole function still needs the opening's imports and helpers.
    start = task.opening if is_body or not task.opening else f"{task.opening}\n    pass\n"
    future = "".join(_FUTURE.findall(code))  # Python takes these only at the top
    return f"{future}{start}{_FUTURE.sub('', code)}\n\n{task.tests}\n"


def passes(program: str, *, seconds: float, memory_mib: int) -> bool:
    with tempfile.TemporaryDirectory(prefix="sft_app-program-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        proof = folder / uuid.uuid4().hex
        (folder / "program.py").write_text(program, encoding="utf-8", errors="replace")
        limits = map(str, (int(seconds) + 2, memory_mib * 2**20, _OUTPUT_BYTES))
        environment = {"PATH": os.defpath, "HOME": name, "TMPDIR": name, "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
        with (folder / "output").open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-s", "-B", "-X", "utf8", "-c", _RUNNER, *limits, str(proof)],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            return process.wait(seconds) == 0 and proof.exists()
        except subprocess.TimeoutExpired:
            return False
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
            process.wait()
