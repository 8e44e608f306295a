"""What the user is told about a source's rows."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from sft_app.data.sources.files import Source
from sft_app.data.store.format import Rejection, Store
from sft_app.errors import InputError

SHOWN_REJECTIONS = 20

NO_ANSWER = "skipped, with no answer to train on"
REJECTED_ANSWER = "skipped for a false label: only preferred answers are trained"
PREFERRED_ONLY = "with a preference: only the chosen (preferred) answer is trained, never the rejected one"
TWO_SYSTEM_PROMPTS = "with a system prompt in the row, which follows the one from the config"
OPENING_ANSWER = "opening with an assistant's turn, which has no prompt and so carries no loss"
SEVERAL_SAMPLES = "made into several samples, since the template writes a turn differently once another follows"
MISSING_COLUMN = "with no value in the column "
ESCAPED = (
    "with a special token spelled out, which is kept as plain text. "
    "If it is meant as the token, set data.special_tokens=parse"
)
UNMET_PROMPT = "with an answer that the template writes without the end of its generation prompt, "
MESSAGES_AS_TEXT = "with a list of messages spelled out in the column "
EMPTY_ANSWER = "with an assistant's turn that has neither text nor a tool call, and so carries no loss"
_WARNINGS = (NO_ANSWER, MISSING_COLUMN, ESCAPED, UNMET_PROMPT, MESSAGES_AS_TEXT, EMPTY_ANSWER)
_SHOWN_REMARKS = 12


def bad_rows_error(rejections: Iterable[Rejection], files: Sequence[str], *, can_skip: bool = True) -> InputError:
    first = list(islice(rejections, SHOWN_REJECTIONS))
    lines = [f"Bad rows (the first {len(first)}):" if len(first) == SHOWN_REJECTIONS else "Bad rows:"]
    if len(first) > 1 and len({(row.file, row.cause) for row in first}) == 1 and len(first[0].cause) > 120:
        others = ", ".join(str(row.line) for row in first[1:])
        lines += [f"  {files[first[0].file]}:{first[0].line}: {first[0].cause}", f"  The same on lines {others}."]
    else:
        lines += [f"  {files[row.file]}:{row.line}: {row.cause}" for row in first]
    way_out = "Fix them, or set data.bad_rows=skip to go on without them." if can_skip else "No usable row is left."
    return InputError("\n".join([*lines, way_out]))


def check_rows(source: Source, store: Store, bad_rows: str) -> None:
    if store.rejected_count and (bad_rows == "error" or not len(store)):
        raise bad_rows_error(store.rejections(), source.file_names, can_skip=bool(len(store)))
    if not len(store):
        reasons = [_sentence(source, store, remark) for remark in store.remarks.counts]
        wanted = "documented functions" if source.options.kind == "python" else "rows"
        cause = "\n".join(reasons[:_SHOWN_REMARKS]) or f"It is empty: it has no {wanted}. Check the path."
        raise InputError(f"Source '{source.name}' ({source.options.path}) has nothing to train on. {cause}")
    for remark, count in store.remarks.counts.items():
        if remark.startswith(MISSING_COLUMN) and count >= np.count_nonzero(store.parts <= 1):
            name = remark.removeprefix(MISSING_COLUMN)
            raise InputError(f"No row of source '{source.name}' has a column '{name}'. Check {source.key}.columns.")


def describe_rows(source: Source, store: Store) -> tuple[list[str], list[str]]:
    """Notes and warnings."""
    notes = list(source.notes)
    warnings: list[str] = []
    for remark, _ in store.remarks.counts.most_common():
        if source.options.kind != "python" or not remark.startswith(("read from", ESCAPED)):
            (warnings if remark.startswith(_WARNINGS) else notes).append(_sentence(source, store, remark))
    if len(notes) > _SHOWN_REMARKS:
        # Rows with ever-changing columns would fill the screen, and hide the remarks that matter.
        notes = [note for number, note in enumerate(notes) if number < 3 or " read from " not in note]
    if store.rejected_count:
        first = next(store.rejections())
        warnings.append(
            f"{source.name}: {store.rejected_count:,} bad rows skipped, and listed in "
            f"rejected.jsonl. The first is {source.file_names[first.file]}:{first.line}: {first.cause}"
        )
    return notes, warnings[-_SHOWN_REMARKS:]


def _sentence(source: Source, store: Store, remark: str) -> str:
    count, (file, line) = store.remarks.counts[remark], store.remarks.first[remark]
    name = source.file_names[file]
    if not line:  # about a whole file
        return f"{name}{f' and {count - 1} more' if count > 1 else ''}: {remark}."
    where = "" if remark.startswith("read from") else f" (first at {name}:{line})"
    return f"{source.name}: {count:,} row{'' if count == 1 else 's'}{where} {remark.removesuffix('.')}."
