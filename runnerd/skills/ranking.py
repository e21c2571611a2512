"""Ranking skills for a query, by the words of their keywords, names and descriptions."""

import difflib
import heapq
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise

from runnerd.sharing.pacing import Pace
from runnerd.skills.skill import Skill

# Chinese and Japanese have no spaces, and Korean joins its endings on: there, pairs of characters are the words.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")
_KEYWORD, _NAME, _DESCRIPTION = 4.0, 3.0, 1.0
_ONE_CHARACTER = 0.2  # it says little, but may be the whole query
_MAX_TEXT = 2048
_HITS_IN_A_STEP = 1000
_MAX_COMPARED = 65
_CLOSE = 0.5


def terms(text: str) -> dict[str, float]:
    """Split a text into search terms, each with its weight."""
    found = {}
    for unspaced, word in _WORD.findall(unicodedata.normalize("NFKC", text[:_MAX_TEXT]).casefold()):
        if word:
            found[word[:-1] if len(word) > 3 and word.endswith("s") else word] = 1.0
        found |= dict.fromkeys(unspaced, _ONE_CHARACTER)
        found |= dict.fromkeys((first + second for first, second in pairwise(unspaced)), 1.0)
    return found


class Postings:
    """For each term, the names of one folder's skills that have it, and how prominently."""

    def __init__(self, by_name: dict[str, Skill]) -> None:
        self.names = by_name.keys()
        self.by_term: defaultdict[str, list[tuple[str, float]]] = defaultdict(list)
        self._pending = iter(by_name.values())

    async def complete(self, pace: Pace) -> None:
        """Take in the skills that are left. Searches that come at once share the work."""
        for skill in self._pending:
            weights = dict.fromkeys(terms(f"{skill.description} {skill.category}"), _DESCRIPTION)
            weights |= dict.fromkeys(terms(" ".join((skill.name, *skill.aliases))), _NAME)
            weights |= dict.fromkeys(terms(" ".join(skill.keywords)), _KEYWORD)
            for term, weight in weights.items():
                self.by_term[term].append((skill.name, weight))
            await pace.step()


async def ranked(visible: dict[str, Skill], postings: Sequence[Postings], query: str) -> list[Skill]:
    """Return all of `visible`, the best match first. The fewer skills have a term, the more it counts.

    `postings` come highest priority first, so a name in one of them hides that name in those that follow.
    """
    pace = Pace()
    for of_folder in postings:
        await of_folder.complete(pace)
    rarities = {}
    for term, own_weight in terms(query).items():
        count = sum(len(of_folder.by_term.get(term, ())) for of_folder in postings)
        rarities[term] = own_weight * math.log(1 + len(visible) / (count or 1))
    scores: defaultdict[str, float] = defaultdict(float)
    for of_folder in reversed(postings):
        for hidden in scores.keys() & of_folder.names:
            del scores[hidden]
        for term, rarity in rarities.items():
            hits = of_folder.by_term.get(term, [])
            for start in range(0, len(hits), _HITS_IN_A_STEP):
                for name, weight in hits[start : start + _HITS_IN_A_STEP]:
                    scores[name] += weight * rarity
                await pace.step()
    if query.strip() in visible:
        scores[query.strip()] = math.inf
    names = sorted(visible)
    await pace.step()
    if scores:
        names.sort(key=scores.__getitem__, reverse=True)
        await pace.step()
    return [visible[name] for name in names]


async def nearest_names(name: str, names: Collection[str]) -> list[str]:
    """Return up to three of the names that look most like a misspelt one."""
    pace = Pace()
    name = name[:_MAX_COMPARED]
    if len(names) > 500:  # difflib is slow; names that share no pair of letters with this one are far anyway
        pairs = {first + second for first, second in pairwise(name)}
        likeness = {}
        for other in names:
            likeness[other] = sum(pair in other for pair in pairs) - len(other) / 20
            await pace.step()
        names = heapq.nlargest(200, likeness, key=likeness.__getitem__)
    matcher = difflib.SequenceMatcher(b=name)
    close = []
    for other in names:
        matcher.set_seq1(other[:_MAX_COMPARED])
        if matcher.quick_ratio() >= _CLOSE and (ratio := matcher.ratio()) >= _CLOSE:
            close.append((ratio, other))
        await pace.step()
    return [other for _, other in heapq.nlargest(3, close)]
