"""What became of a source's rows: the errors that stop a command, and the lines that sum it up."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from itertools import islice

import numpy as np

from sft_app.data.notices import ESCAPED, HAS_COLUMN, NO_ANSWER, missing_column
from sft_app.data.records.expressions import RowExpressions
from sft_app.data.sources.files import Source
from sft_app.data.store.format import Rejection, Store
from sft_app.data.values import normal_name
from sft_app.errors import InputError
from sft_app.notices import Notice, warning

SHOWN_REJECTIONS = 20
_SHOWN_NOTICES, _SHOWN_FORMS = 40, 3
_FEW_ROWS = 5  # a margin, since a fraction of a handful of rows means little


def bad_rows_error(
    rejections: Iterable[Rejection],
    files: Sequence[str],
    about_files: Iterable[tuple[int, Notice]],
    *,
    can_skip: bool = True,
) -> InputError:
    """Lists the bad rows and how their files were read, since a wrong sheet, header or encoding is often the cause."""
    first = list(islice(rejections, SHOWN_REJECTIONS))
    lines = [f"Bad rows (the first {len(first)}):" if len(first) == SHOWN_REJECTIONS else "Bad rows:"]
    if len(first) > 1 and len({(row.file, row.cause) for row in first}) == 1 and len(first[0].cause) > 120:
        others = ", ".join(str(row.line) for row in first[1:])
        lines += [f"  {files[first[0].file]}:{first[0].line}: {first[0].cause}", f"  The same on lines {others}."]
    else:
        lines += [f"  {files[row.file]}:{row.line}: {row.cause}" for row in first]
    bad_files = {row.file for row in first}
    lines += [f"{files[file]}: {_with_example(notice)}" for file, notice in about_files if file in bad_files]
    way_out = "Fix them, or set data.bad_rows=skip to go on without them." if can_skip else "No usable row is left."
    return InputError("\n".join([*lines, way_out]))


def check_rows(source: Source, store: Store, bad_rows: str) -> None:
    present = [notice.text for notice in store.notices.counts if notice.kind == HAS_COLUMN]
    for name in sorted(RowExpressions(source.options, source.key).columns.difference(present)) if present else ():
        raise InputError(
            f"No row of source '{source.name}' has a column '{name}', which {source.key}.filter or {source.key}.format "
            f"reads. Columns: {', '.join(present)[:600]}."
        )
    if store.rejected_count and (bad_rows == "error" or not len(store)):
        raise bad_rows_error(
            store.rejections(), source.file_names, store.notices.about_files(), can_skip=bool(len(store))
        )
    if not len(store):
        reasons = [_located(source, store, notice).text for notice in store.notices.counts if notice.kind != HAS_COLUMN]
        wanted = "documented functions" if source.options.kind == "python" else "rows"
        cause = "\n".join(reasons[:_SHOWN_NOTICES]) or f"It is empty: it has no {wanted}. Check the path."
        raise InputError(f"Source '{source.name}' ({source.options.path}) has nothing to train on. {cause}")
    for name in map(normal_name, filter(None, asdict(source.options.columns).values())):
        if store.notices.counts[missing_column(name)] >= np.count_nonzero(store.parts <= 1):
            raise InputError(f"No row of source '{source.name}' has a column '{name}'. Check {source.key}.columns.")


def require_answers(source: Source, store: Store, max_dropped: float, *, enforce: bool) -> list[Notice]:
    """Refuses a source in which most rows have no answer, since that suggests the wrong column."""
    found = [notice for notice in store.notices.counts if notice.kind == NO_ANSWER.kind]
    skipped, kept = sum(store.notices.counts[notice] for notice in found), np.count_nonzero(store.parts <= 1)
    if skipped <= kept + _FEW_ROWS or skipped <= max_dropped * (skipped + kept):
        return []
    text = "\n".join(
        [
            f"{skipped:,} of the {skipped + kept:,} rows of source '{source.name}' have no answer to train on.",
            *(_located(source, store, notice).text for notice in found[:_SHOWN_FORMS]),
            f"Name the answer's column with {source.key}.columns.response, "
            "or set data.max_dropped_fraction=1 to train on the rest.",
        ]
    )
    if enforce:
        raise InputError(text)
    return [warning("too_many_dropped", text)]


def describe_rows(source: Source, store: Store) -> list[Notice]:
    """The notices about a source's rows: notes and then warnings, each with the most frequent first."""
    expected = (HAS_COLUMN, "columns", ESCAPED.kind) if source.options.kind == "python" else (HAS_COLUMN,)
    found = [notice for notice, _ in store.notices.counts.most_common() if notice.kind not in expected]
    # Rows with ever-changing columns would fill the screen, and hide the notices that matter.
    further_forms = set([notice for notice in found if notice.kind == "columns"][_SHOWN_FORMS:])
    kept = [notice for notice in found if notice not in further_forms]
    notes, warnings = (
        _shown(source, store, [notice for notice in kept if notice.is_warning == wanted]) for wanted in (False, True)
    )
    if store.rejected_count:
        first = next(store.rejections())
        text = (
            f"{source.name}: {store.rejected_count:,} bad rows skipped, and listed in "
            f"rejected.jsonl. The first is {source.file_names[first.file]}:{first.line}: {first.cause}"
        )
        warnings.append(warning("bad_rows", text))
    return [*notes, *warnings]


def _shown(source: Source, store: Store, notices: list[Notice]) -> list[Notice]:
    shown = [_located(source, store, notice) for notice in notices[:_SHOWN_NOTICES]]
    if rest := notices[_SHOWN_NOTICES:]:
        text = f'{source.name}: {len(rest):,} rarer notices are under "remarks" in {store.folder / "store.json"}.'
        shown.append(Notice("more_notices", text, rest[0].is_warning))
    return shown


def _located(source: Source, store: Store, notice: Notice) -> Notice:
    """The notice as a whole sentence, with its count and its first place."""
    count, (file, line) = store.notices.counts[notice], store.notices.first[notice]
    name, text = source.file_names[file], _with_example(notice)
    if not line:  # about a whole file
        return replace(notice, text=f"{name}{f' and {count - 1} more' if count > 1 else ''}: {text}")
    where = "" if notice.kind == "columns" else f" (first at {name}:{line})"
    rows = f"{count:,} row{'' if count == 1 else 's'}"
    return replace(notice, text=f"{source.name}: {rows}{where} {text}")


def _with_example(notice: Notice) -> str:
    return f"{notice.text.removesuffix('.')}." + (f" Example: {notice.example}" if notice.example else "")
