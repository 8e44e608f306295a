"""What the user is told about a source's rows."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from itertools import islice

import numpy as np

from sft_app.data.readers.values import normal_name
from sft_app.data.sources.files import Source
from sft_app.data.store.format import Rejection, Store
from sft_app.errors import InputError
from sft_app.notices import Notice, warning

SHOWN_REJECTIONS = 20
_SHOWN_NOTICES = 12

# Each text completes "12 rows ...".
NO_ANSWER = warning("no_answer", "skipped, with no answer to train on")
REJECTED_ANSWER = Notice("rejected_answer", "skipped for a false label: only preferred answers are trained")
DROPPED_BY_TRANSFORM = Notice("dropped_by_transform", "dropped, since data.transform returned None")
PREFERRED_ONLY = Notice(
    "preferred_only", "with a preference: only the chosen (preferred) answer is trained, never the rejected one"
)
TWO_SYSTEM_PROMPTS = Notice(
    "two_system_prompts", "with a system prompt in the row, which follows the one from the config"
)
OPENING_ANSWER = Notice(
    "opening_answer", "opening with an assistant's turn, which has no prompt and so carries no loss"
)
SEVERAL_SAMPLES = Notice(
    "several_samples", "made into several samples, since the template writes a turn differently once another follows"
)
ESCAPED = warning(
    "escaped_token",
    "with a special token spelled out, which is kept as plain text. "
    "If it is meant as the token, set data.special_tokens=parse",
)
EMPTY_ANSWER = warning(
    "empty_answer", "with an assistant's turn that has neither text nor a tool call, and so carries no loss"
)


def missing_column(name: str) -> Notice:
    return warning("missing_column", f"with no value in the column {name}")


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
        reasons = [_located(source, store, notice).text for notice in store.notices.counts]
        wanted = "documented functions" if source.options.kind == "python" else "rows"
        cause = "\n".join(reasons[:_SHOWN_NOTICES]) or f"It is empty: it has no {wanted}. Check the path."
        raise InputError(f"Source '{source.name}' ({source.options.path}) has nothing to train on. {cause}")
    for name in map(normal_name, filter(None, asdict(source.options.columns).values())):
        if store.notices.counts[missing_column(name)] >= np.count_nonzero(store.parts <= 1):
            raise InputError(f"No row of source '{source.name}' has a column '{name}'. Check {source.key}.columns.")


def describe_rows(source: Source, store: Store) -> list[Notice]:
    expected = ("columns", ESCAPED.kind) if source.options.kind == "python" else ()
    found = [_located(source, store, notice) for notice, _ in store.notices.counts.most_common()]
    notes = [notice for notice in found if not notice.is_warning and notice.kind not in expected]
    warnings = [notice for notice in found if notice.is_warning and notice.kind not in expected]
    if len(notes) > _SHOWN_NOTICES:
        # Rows with ever-changing columns would fill the screen, and hide the notices that matter.
        notes = [note for number, note in enumerate(notes) if number < 3 or note.kind != "columns"]
    if store.rejected_count:
        first = next(store.rejections())
        text = (
            f"{source.name}: {store.rejected_count:,} bad rows skipped, and listed in "
            f"rejected.jsonl. The first is {source.file_names[first.file]}:{first.line}: {first.cause}"
        )
        warnings.append(warning("bad_rows", text))
    return [*notes, *warnings[-_SHOWN_NOTICES:]]


def _located(source: Source, store: Store, notice: Notice) -> Notice:
    """The notice as a whole sentence, with its count and its first place."""
    count, (file, line) = store.notices.counts[notice], store.notices.first[notice]
    name = source.file_names[file]
    if not line:  # about a whole file
        return replace(notice, text=f"{name}{f' and {count - 1} more' if count > 1 else ''}: {notice.text}.")
    where = "" if notice.kind == "columns" else f" (first at {name}:{line})"
    rows = f"{count:,} row{'' if count == 1 else 's'}"
    return replace(notice, text=f"{source.name}: {rows}{where} {notice.text.removesuffix('.')}.")
