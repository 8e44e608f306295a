"""Prompts that the data answers in several ways."""

from collections import defaultdict

from sft_app.data.corpus import Corpus
from sft_app.evaluation.answers import answer_spans

Conflict = list[list[int]]  # the samples that give each answer, with the most frequent answer first


def find_conflicts(corpus: Corpus) -> list[Conflict]:
    """Samples whose last answers differ, after the same tokens and images. The largest groups come first."""
    by_prompt = defaultdict[bytes, list[int]](list)
    for index in range(len(corpus)):
        if (start := answer_spans(corpus, index)[-1][0]) > 1:
            by_prompt[corpus.content_hash(index, start)].append(index)
    conflicts = []
    for samples in (samples for samples in by_prompt.values() if len(samples) > 1):
        by_answer = defaultdict[bytes, list[int]](list)
        for index in samples:
            by_answer[corpus.tokens(index)[slice(*answer_spans(corpus, index)[-1])].tobytes()].append(index)
        if len(by_answer) > 1:
            conflicts.append(sorted(by_answer.values(), key=len, reverse=True))
    return sorted(conflicts, key=lambda conflict: -sum(map(len, conflict)))
