"""Shares examples out over DP ranks and micro-batches, by their sizes alone. Every rank computes the same."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from typing import TypeAlias

#: For each rank or micro-batch, the numbers of its examples.
Bins: TypeAlias = list[list[int]]


def _largest_first(sizes: Sequence[int], examples: Sequence[int]) -> list[int]:
    return sorted(examples, key=lambda example: -sizes[example])


def _load(sizes: Sequence[int], examples: Sequence[int]) -> int:
    return sum(sizes[example] for example in examples)


def _narrow_the_gap(sizes: Sequence[int], full: list[int], empty: list[int], gap: int) -> int:
    """Make the move or the swap that brings two bins closest. Returns how much went over, which is 0 if none helps."""
    offers: list[int | None] = [None, *sorted(empty, key=sizes.__getitem__)]
    offered = [0 if offer is None else sizes[offer] for offer in offers]
    choices = []
    for example in full:
        ideal = bisect_left(offered, sizes[example] - gap / 2)
        for place in range(max(0, ideal - 1), min(ideal + 1, len(offers))):
            choices.append((abs(gap - 2 * (sizes[example] - offered[place])), example, place))
    new_gap, example, place = min(choices, default=(gap, 0, 0))
    if new_gap >= gap:
        return 0
    full.remove(example)
    empty.append(example)
    if (offer := offers[place]) is not None:
        empty.remove(offer)
        full.append(offer)
    return sizes[example] - offered[place]


def _even_out(sizes: Sequence[int], examples: Sequence[int], count: int) -> Bins:
    """Each example goes to the emptiest bin, largest first. Then the fullest and the emptiest trade."""
    bins: Bins = [[] for _ in range(count)]
    heap = [(0, number) for number in range(count)]
    for example in _largest_first(sizes, examples):
        load, number = heap[0]
        bins[number].append(example)
        heapq.heapreplace(heap, (load + sizes[example], number))
    loads = [_load(sizes, each) for each in bins]
    for _ in range(4 * count):
        full = loads.index(max(loads))
        empty = loads.index(min(loads))
        if not (moved := _narrow_the_gap(sizes, bins[full], bins[empty], loads[full] - loads[empty])):
            break
        loads[full] -= moved
        loads[empty] += moved
    return bins


def _first_fit(sizes: Sequence[int], examples: Sequence[int], capacity: int) -> Bins:
    bins: Bins = []
    room: list[int] = []
    for example in _largest_first(sizes, examples):
        number = next((number for number, left in enumerate(room) if left >= sizes[example]), len(room))
        if number == len(room):
            bins.append([])
            room.append(capacity)
        bins[number].append(example)
        room[number] -= sizes[example]
    return bins


def _fit_into(sizes: Sequence[int], examples: Sequence[int], count: int, capacity: int) -> Bins | None:
    """Even bins if they fit, because a pipeline runs at the pace of its largest micro-batch. Otherwise tight ones."""
    bins = _even_out(sizes, examples, count)
    if all(_load(sizes, each) <= capacity for each in bins):
        return bins
    bins = _first_fit(sizes, examples, capacity)
    return bins + [[] for _ in range(count - len(bins))] if len(bins) <= count else None


def share_out(sizes: Sequence[int], ranks: int, capacity: int, multiple: int = 1) -> list[Bins]:
    """Each rank's micro-batches. All ranks get the same number, a positive multiple of ``multiple``.

    No size may exceed ``capacity``. A micro-batch is empty only where there are too few examples.
    """
    shares = _even_out(sizes, range(len(sizes)), ranks)
    most = max(_load(sizes, share) for share in shares)
    count = multiple * max(1, -(-most // (capacity * multiple)))
    while True:
        found = [bins for share in shares if (bins := _fit_into(sizes, share, count, capacity)) is not None]
        if len(found) == ranks:
            return [[sorted(each) for each in bins] for bins in found]
        count += multiple
