"""From the names of one model to templates that hold for any number of layers and any suffix."""

import re
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import combinations

from ckptcore.checkpoint.names import skeleton
from ckptcore.models.names.rules import Rule
from ckptcore.models.names.templates import Matcher, holes
from tools.catalogue.observing import Opaque

_DIGITS = re.compile(r"([0-9]+)")
_HOLES = "ijklmn"
_SAMPLE = {hole: 901 + number for number, hole in enumerate(_HOLES)}
_DEEP = 8  # more literal copies of one template than this are per-layer facts of a single config


def templates(rows):
    """Rows of names that belong together, with holes for the numbers that carry over.

    Returns each row's templates.
    """
    alike = defaultdict(list)
    for row in rows:
        alike[skeleton(row[0])].append(row)
    return {row: made for group in alike.values() for row, made in _generalise(group).items()}


def _generalise(rows):
    pieces = _DIGITS.split(rows[0][0])
    counters = [
        at
        for at in range(1, len(pieces), 2)
        if _is_word(pieces, at) or len({_DIGITS.split(row[0])[at] for row in rows}) > 4
    ]
    for count in range(len(counters), -1, -1):
        for chosen in combinations(counters, count):
            made = {row: _with_holes(row, chosen) for row in rows}
            by_first = defaultdict(set)
            for row in made.values():
                by_first[row and row[0]].add(row)
            if None not in by_first and all(len(each) == 1 for each in by_first.values()):
                if len(by_first) > _DEEP and any(row[0] != row[-1] for row in rows):
                    raise Opaque(f"{rows[0][0]} is numbered anew")
                return made
    raise Opaque(f"{rows[0][0]} has two published names")


def _is_word(pieces, at):
    return pieces[at - 1][-1:] in ("", ".") and pieces[at + 1][:1] in ("", ".")


def _last_word(text):
    return text.rstrip(".").rpartition(".")[2]


def _with_holes(row, chosen):
    """None unless every name has the chosen numbers of the first, in their order."""
    first = _DIGITS.split(row[0])
    values, made = [first[at] for at in chosen], []
    for position, name in enumerate(row):
        pieces, at = _DIGITS.split(name), -1
        for hole, value, own in zip(_HOLES, values, chosen, strict=False):
            later = [n for n in range(at + 2, len(pieces), 2) if pieces[n] == value]
            # Prefer the number that follows the same word, then one that is a word itself.
            later.sort(
                key=lambda n: (
                    _last_word(pieces[n - 1]) != _last_word(first[own - 1]),
                    not _is_word(pieces, n),
                )
            )
            if not later:
                return None
            at = later[0] if position else own
            pieces[at] = f"{{{hole}}}"
        made.append("".join(pieces))
    return tuple(made)


def prefix_renames(pairs, both_ways=True):
    """Few prefixes that turn each left template into its right one, and back."""
    renames = {}
    _descend(pairs, renames, 1, None)
    for _ in range(3):
        wrong = [pair for pair in pairs if not _holds(pair, renames, both_ways)]
        if not wrong:
            break
        for pair in wrong:
            _mend(pair, pairs, renames, both_ways)
    return dict(sorted(renames.items()))


def _descend(pairs, renames, depth, inherited):
    """Give each prefix of `depth` words the counterpart that suits most of the names below it."""
    below = defaultdict(list)
    for left, right in pairs:
        if len(words := left.split(".")) >= depth:
            below[".".join(words[:depth])].append((left, right))
    for prefix, group in below.items():
        current = f"{inherited}.{prefix.rpartition('.')[2]}" if inherited else prefix
        votes = Counter(filter(None, (_counterpart(prefix, *pair) for pair in group)))
        best, count = max(votes.items(), key=lambda item: item[1], default=(current, 0))
        # Where several differ, each gets its own rule further down.
        if count > votes[current] and (2 * count > len(group) or len(votes) == 1):
            renames[prefix] = current = best
        _descend(group, renames, depth + 1, current)


def _counterpart(prefix, left, right):
    rest = left[len(prefix) :]
    stem = right[: len(right) - len(rest)]
    return stem if right.endswith(rest) and set(holes(stem)) == set(holes(prefix)) else None


def _mend(pair, pairs, renames, both_ways):
    """Add the shortest prefix that makes `pair` right and no other wrong."""
    left, right = pair
    good = [other for other in pairs if _holds(other, renames, both_ways)]
    words = left.split(".")
    for depth in range(1, len(words) + 1):
        prefix = ".".join(words[:depth])
        if pair not in good and (stem := _counterpart(prefix, left, right)):
            tried = renames | {prefix: stem}
            near = [p for p in good if p[0].startswith(prefix) or p[1].startswith(stem)]
            if depth == len(words) or all(_holds(p, tried, both_ways) for p in (pair, *near)):
                renames[prefix] = stem
                return


def _holds(pair, renames, both_ways):
    forward, backward = _matchers(tuple(renames.items()))
    left, right = (name.format_map(_SAMPLE) for name in pair)
    made, depth = _renamed(left, forward)
    if not both_ways:
        return made == right
    unmade, depth_back = _renamed(right, backward)
    # Neither may pass for the other side's spelling.
    is_clear = left == right or (
        depth > _renamed(left, backward)[1] and depth_back > _renamed(right, forward)[1]
    )
    return (made, unmade) == (right, left) and is_clear


@lru_cache(2)
def _matchers(renames):
    return Matcher(renames), Matcher((right, left) for left, right in renames)


def _renamed(name, matcher):
    found = matcher.match(name)
    if not found:
        return name, 0
    return found.value.format_map(found.numbers) + found.rest, len(name) - len(found.rest)


def rules(groups):
    rows = templates([(*group.live, *group.published) for group in groups])
    made = {}
    for live, published, fields in groups:
        row, fields = rows[*live, *published], dict(fields)
        if fields.pop("whole_is_live"):
            parts = row[1:]
            sides = {"native": row[0], "published": parts if len(parts) > 1 else parts[0]}
        else:
            sides = {"native": row[: len(live)], "published": row[-1]}
        made[row] = Rule(**sides, **fields)
    return tuple(made.values())
