"""Each chat is on one side of the validation split, however its rows are saved."""

import pytest

from tests.data.views import chat, growing
from tests.helpers import write_jsonl


def assert_chats_are_apart(data):
    train, validation = set(data.train.column("owner")), set(data.validation.column("owner"))
    assert not train & validation
    assert 0.15 < len(validation) / len(train | validation) < 0.5


@pytest.mark.parametrize("opening", [(), ("Hi", "Hello"), ("1+1", "2", "2+2", "4", "3+3", "6")])
def test_a_row_for_each_turn_and_a_shared_opening(prepare, opening):
    assert_chats_are_apart(prepare([row for n in range(40) for row in growing(n, opening)], val_fraction=0.3))


def test_a_greeting_s_row_stays_with_the_chat_that_goes_on_from_its_answer(prepare):
    openings = [("Hi", f"Hello, guest {n}") for n in range(40)]
    rows = [row for n, opening in enumerate(openings) for row in (chat(*opening, owner=n), *growing(n, opening))]
    assert_chats_are_apart(prepare(rows, val_fraction=0.3))


def test_the_branches_of_a_conversation_stay_together(prepare):
    rows = [chat(f"ask {n}", f"say {way}", f"and {way}", "a", owner=n) for n in range(40) for way in range(4)]
    assert_chats_are_apart(prepare(rows, val_fraction=0.3))


@pytest.mark.parametrize("column", ["conversation_id", "sessionId", "Dialog ID"])
@pytest.mark.parametrize("first", ["Hi", "ask {}"])
def test_a_chat_s_id_joins_rows_that_share_no_text(prepare, column, first):
    questions = (first, "more on {}", "Thanks")
    rows = [chat(text.format(n), "a", owner=n, **{column: n}) for n in range(40) for text in questions]
    assert_chats_are_apart(prepare(rows, val_fraction=0.3))
    apart = prepare(rows, val_fraction=0.3, columns__group="")
    assert set(apart.train.column("owner")) & set(apart.validation.column("owner"))


def test_an_id_for_every_row_and_other_chats_leave_a_single_turn_s_group(prepare):
    rows = [chat(f"q{n % 5}", f"a{n}") for n in range(60)]
    plain = prepare(rows).train.numbers("group").tolist()
    named = [row | {"conversation_id": n} for n, row in enumerate(rows)]
    assert prepare(named + growing(1)).train.numbers("group").tolist()[:60] == plain
    assert len(set(plain)) == 5


@pytest.mark.parametrize(("ids", "kept"), [("chat-{}", 9), ("{}", 10)])
def test_an_id_reaches_into_val_path_unless_it_only_counts_the_rows(prepare, tmp_path, ids, kept):
    held = write_jsonl(tmp_path / "held.jsonl", [chat("later", "a", chat_id=ids.format(0))])
    data = prepare([chat(f"q{n}", "a", chat_id=ids.format(n)) for n in range(10)], val_path=held)
    assert len(data.train) == kept
