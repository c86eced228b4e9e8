"""Finds torch's out-of-memory messages in a log of any size, however it was wrapped, coloured or prefixed."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from fitcheck.spec.base import MIB
from fitcheck.spec.diagnosis import MemoryReport
from fitcheck.spec.errors import FitcheckError

MOST_MESSAGES = 1000
_CHUNK_BYTES, _BEFORE, _AFTER = 4 * MIB, 600, 6000
# A hard wrap can cut any one of these, but not all.
_HINTS = ("out of memory", "outofmemory", "tried to", "total capac", "would exceed", "alloc_failed")
_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\u001b|\\033|\^\[|␛)\[[0-9;?]{0,30}[a-zA-Z]")
_STAMP = r"\[?\d{4}[-/]\d\d[-/]\d\d[T ][\d:.,]+Z?\]?|\[?\d\d:\d\d:\d\d[\d.,]*\]?"
_PREFIX = re.compile(
    rf"(?:\s{{0,40}}(?:{_STAMP}|\[[^\]\n]{{1,60}}\]:?|\([^()\n]{{0,40}}pid=[^()\n]{{0,40}}\)|[\w.-]{{1,40}} "
    rf"+\||[\w.-]{{1,30}}:(?= )(?<=\d:)|[>│┃|]|(?:ERROR|INFO|WARNING|E)(?= )(?: \d\d-\d\d)?)){{1,8}}"
)
_RANK = re.compile(r"\[(?:rank|default) ?(\d+)\]", re.I)
_SIZE = r"(\d[\d,]{0,20}(?:\.\d{1,6})?)(bytes|[kmgt]i?b)"
_UNITS = {"b": 1 / MIB, "k": 1 / 1024, "m": 1, "g": 1024, "t": MIB}
_START = re.compile(r"triedtoallocate|wouldexceedallowedmemory")
_FIELDS = {
    "requested_mib": rf"(?:triedtoallocate|requested:){_SIZE}",
    "capacity_mib": rf"{_SIZE}totalcapacity|(?:totalcapaci?tyof|devicelimit:){_SIZE}",
    "allocated_mib": rf"{_SIZE}(?:alreadyallocated|isallocatedbypytorch)|currentlyallocated:{_SIZE}",
    "free_mib": rf"{_SIZE}(?:is)?free(?!\()|free\(accordingtocuda\):{_SIZE}",
    "reserved_mib": rf"{_SIZE}reservedintotal",
    "unallocated": rf"{_SIZE}(?:cached|isreservedbypytorchbutunallocated)",
    "process_mib": rf"thisprocesshas{_SIZE}",
    "allowed_mib": rf"{_SIZE}allowed",
    "private_pools_mib": rf"{_SIZE}allocatedinprivatepools",
}


def read_log(stream: BinaryIO, name: str) -> tuple[MemoryReport, int]:
    """The first message that gives the most figures, and how many messages there are."""
    best, count, mentioned = MemoryReport(), 0, False
    for passage in _passages(stream):
        mentioned |= any(hint in passage.lower() for hint in ("out of memory", "outofmemory", "alloc_failed"))
        for report in parse(passage):
            count += 1
            best = max(
                best,
                report,
                key=lambda it: (
                    (it.capacity_mib is not None) + (it.allocated_mib is not None) + (it.requested_mib is not None)
                ),
            )
        if count >= MOST_MESSAGES:
            break
    if count:
        return best, count
    if mentioned:
        raise FitcheckError(
            f"{name} says that memory ran out, but not in torch's GPU allocator, so it gives no figures. "
            "Check nvidia-smi for other processes, and the host's RAM."
        )
    raise FitcheckError(
        f'{name} holds no out-of-memory message. Give the text around "CUDA out of memory. Tried to allocate".'
    )


def parse(passage: str) -> list[MemoryReport]:
    """Lines are regrouped by rank and joined without any white space, which undoes every kind of wrapping."""
    ranks: dict[str, list[str]] = {}
    rank = ""
    for line in _COLOUR.sub("", passage).replace("\\n", "\n").splitlines():
        prefix = _PREFIX.match(line)
        if prefix and (named := _RANK.search(prefix[0])):
            rank = named[1]
        ranks.setdefault(rank, []).append(line[prefix.end() if prefix else 0 :].rstrip("│┃| "))
    reports = []
    for lines in ranks.values():
        messages = _START.split(re.sub(r"\s+", "", "".join(lines)).lower())[1:]
        reports += [_report(f"triedtoallocate{message[:2500]}") for message in messages]
    return [report for report in reports if report.requested_mib is not None]


def _report(message: str) -> MemoryReport:
    figures = {name: _mib(found) for name, pattern in _FIELDS.items() if (found := re.search(pattern, message))}
    unallocated = figures.pop("unallocated", None)
    if unallocated is not None and "allocated_mib" in figures:
        figures.setdefault("reserved_mib", figures["allocated_mib"] + unallocated)
    device = re.search(r"gpu(\d{1,3})(?:;|has)", message)
    listed = {found[1]: _mib(found) for found in re.finditer(rf"process(\d{{1,10}})has{_SIZE}", message)}
    return MemoryReport.model_validate(figures | {"processes_mib": listed, "device": device and int(device[1])})


def _mib(found: re.Match[str]) -> float:
    number, unit = [group for group in found.groups() if group][-2:]
    if re.fullmatch(r"\d+,\d\d", number):  # torch prints two decimals, so this comma is a decimal point.
        number = number.replace(",", ".")
    return float(number.replace(",", "")) * _UNITS[unit[0]]


def _passages(stream: BinaryIO) -> Iterator[str]:
    """The text around each hint, without ever holding the whole log."""
    raw = stream.read(_CHUNK_BYTES)
    decoder = codecs.getincrementaldecoder(json.detect_encoding(raw))(errors="replace")
    text = ""
    while raw or text:
        text += decoder.decode(raw)
        raw = stream.read(_CHUNK_BYTES)
        lowered = text.encode("ascii", "replace").lower()  # Of the same length as the text, and quick to search.
        hits = sorted(
            found.start()
            for hint in _HINTS
            if hint.encode() in lowered
            for found in re.finditer(hint.encode(), lowered)
        )
        ready = len(text) - _AFTER if raw else len(text)
        start = end = 0
        for hit in (hit for hit in hits if hit < ready):
            if hit - _BEFORE > end:
                yield text[start:end]
                start = text.find("\n", hit - _BEFORE, hit) + 1 or hit - _BEFORE
            end = hit + _AFTER
        yield text[start:end]
        text = text[max(0, ready - _BEFORE) :] if raw else ""
