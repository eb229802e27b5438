"""Tokenizing sources into the cache, part by part, so that only the parts that are missing cost any time.

A bundle is one large source, or several small ones in a row. Its parts are named after its content and the settings,
and numbered. Where bundles and parts end depends on the data alone, so every process finds the same boundaries.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash

from moe_parallel.data.batching import parts
from moe_parallel.data.batching.parts import Part
from moe_parallel.data.encoding import Encoded, Encoder, NumberedRow, in_chunks, library_versions
from moe_parallel.data.report import Report
from moe_parallel.data.sources.find import Source
from moe_parallel.data.sources.text_files import ReadOptions
from moe_parallel.data.stored import Examples
from moe_parallel.errors import UsageError, logger
from moe_parallel.files import digests
from moe_parallel.files.names import cache_folder
from moe_parallel.files.partial import remove_abandoned
from moe_parallel.progress import Task, working_on

TOKENIZING_CODE = Path(__file__).parents[1]  # all of data/
BUNDLE_BYTES = 2**22  # of small files, on average
CHUNKS_IN_A_PART = 128  # which make about 16 MB of text
_LONG_PASS_SECONDS = 60


@dataclass(frozen=True)
class Tokenized:
    examples: Examples
    report: Report
    digest: str  # of the tokens and labels alone
    inputs: str  # a digest of the sources and the settings, which no release changes


class Manifest(NamedTuple):
    """The information that a process needs to open a corpus whose parts are in its cache."""

    names: list[str]  # of the parts, in order
    report: Report
    digest: str
    inputs: str

    def open(self) -> Tokenized:
        return Tokenized(parts.open_examples(self.names), self.report, self.digest, self.inputs)


class Bundle(NamedTuple):
    key: str
    first_source: int
    sources: Sequence[Source]

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)

    def name_of(self, number: int) -> str:
        return f"{self.key}-{number}"

    def names_in(self, found: Mapping[str, Part]) -> list[str] | None:
        """Return the names of all the bundle's parts, or None if one is not among those `found`."""
        names: list[str] = []
        while part := found.get(self.name_of(len(names))):
            names.append(part.name)
            if part.is_last:
                return names
        return None


class _Label(NamedTuple):
    """The information that is passed along with a chunk of rows while it is tokenized."""

    part: str
    rows: int
    remarks: list[tuple[int, str]] | None  # of the bundle's sources, with its last chunk


class Corpus:
    """A set of sources, with the encoder that tokenizes them."""

    def __init__(self, sources: Sequence[Source], encoder: Encoder) -> None:
        self.encoder, described = encoder, encoder.describe()
        self.inputs = _digest([described, *(source.digest for source in sources)])
        # With this package's own source in the key, no release reads the masks of another.
        code = [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in sorted(TOKENIZING_CODE.rglob("*.py"))]
        of_images = [encoder.images.describe()] if encoder.images else []
        settings = _digest([*code, described, encoder.describe_rules(), *of_images, *library_versions()])
        self.bundles: list[Bundle] = []
        self.written: set[str] = set()  # a part with a dead URL is good for this pass alone
        for first, last in itertools.pairwise(_bundle_bounds(sources)):
            # An image's path may be relative to the file that names it.
            content = (f"{source.digest} {source.name if encoder.images else ''}" for source in sources[first:last])
            self.bundles.append(Bundle(_digest([settings, *content]), first, sources[first:last]))

    def find_parts(self) -> dict[str, Part]:
        """Return those of the corpus's parts that this process's cache holds."""
        _remove_abandoned_files()
        keys = {bundle.key for bundle in self.bundles}
        names = (path.stem for path in cache_folder().glob("*-*.arrow") if path.stem.partition("-")[0] in keys)
        found = filter(None, map(parts.find_part, names))
        return {part.name: part for part in found if self._has_current_images(part.name)}

    def _has_current_images(self, name: str) -> bool:
        return not self.encoder.images or name in self.written or parts.has_same_image_files(name)

    def is_complete(self, found: Mapping[str, Part]) -> bool:
        return all(bundle.names_in(found) for bundle in self.bundles)

    def tokenize(self, found: Mapping[str, Part], cores: int, node: int = 0, nodes: int = 1) -> None:
        """Write this node's share of the parts that are not among those `found`."""
        if found:
            logger.info(
                f"{len(found):,} parts of the tokenized data are in the cache {cache_folder()}. The other parts are "
                "being tokenized."
            )
        start = time.monotonic()
        encoded = self.encoder.encode(self._missing_chunks(found, node, nodes), cores)
        with working_on("Tokenizing", unit="rows") as task:
            for name, chunks in itertools.groupby(encoded, lambda chunk: chunk[0].part):
                parts.write_part(name, (_counted(*chunk, task) for chunk in chunks))
                self.written.add(name)
        if time.monotonic() - start > _LONG_PASS_SECONDS:
            time.sleep(digests.SETTLING_SECONDS)  # so that the digests are remembered now, and not by the next start

    def _missing_chunks(
        self, found: Mapping[str, Part], node: int, nodes: int
    ) -> Iterator[tuple[_Label, list[NumberedRow]]]:
        """Yield the chunks of this node's parts.

        The nodes take the parts of a large bundle in turn, and each has to parse all its rows. A small bundle goes
        whole to the node that has the least work so far.
        """
        missing = list({bundle.key: bundle for bundle in self.bundles if not bundle.names_in(found)}.values())
        loads, large = [0] * nodes, sum(bundle.size for bundle in missing) / (2 * nodes)
        for bundle in missing:
            owner, is_shared = loads.index(min(loads)), bundle.size > large
            loads[owner] += bundle.size // nodes if is_shared else bundle.size
            if is_shared or owner == node:
                for number, label, rows in self._chunks(bundle):
                    if label.part not in found and (not is_shared or (owner + number) % nodes == node):
                        yield label, rows

    def _chunks(self, bundle: Bundle) -> Iterator[tuple[int, _Label, list[NumberedRow]]]:
        """Yield all chunks of a bundle, each with its part's number. An empty chunk ends them."""
        options = ReadOptions(self.encoder.shapes.rate_header, self.encoder.data_encoding, self.encoder.text_unit)
        remarks: list[tuple[int, str]] = []

        def rows_of(number: int, source: Source) -> Iterator[NumberedRow]:
            return ((number, row) for row in source.rows(options, lambda remark: remarks.append((number, remark))))

        number = 0
        rows = itertools.chain.from_iterable(itertools.starmap(rows_of, enumerate(bundle.sources)))
        for index, chunk in enumerate(in_chunks(rows)):
            number = index // CHUNKS_IN_A_PART
            yield number, _Label(bundle.name_of(number), len(chunk), None), chunk
        yield number, _Label(bundle.name_of(number), 0, remarks), []

    def parts_in_order(self, found: Mapping[str, Part]) -> list[str]:
        if not self.is_complete(found):
            raise UsageError(
                f"The token cache {cache_folder()} or an image changed while the data was tokenized. Run this again."
            )
        return [name for bundle in self.bundles for name in bundle.names_in(found) or ()]

    def manifest(self, found: Mapping[str, Part]) -> Manifest:
        """Return the manifest, once this process's cache holds all parts."""
        names, report = self.parts_in_order(found), Report()
        for bundle in self.bundles:
            for name in bundle.names_in(found) or ():
                report.add(parts.report_of(name), bundle.first_source)
        return Manifest(names, report, parts.digest_of_tokens(names), self.inputs)


def _counted(label: _Label, encoded: Encoded | None, report: Report, task: Task) -> tuple[Encoded | None, Report, bool]:
    task.done += label.rows
    report.remarks = label.remarks or []
    return encoded, report, label.remarks is not None


def _digest(texts: Sequence[str]) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode("\0".join(texts)))


def _bundle_bounds(sources: Sequence[Source]) -> list[int]:
    """Return the number of each bundle's first source, and the number of sources.

    A source's digest decides whether a bundle ends with it, so a new file changes only the bundle that it joins.
    """
    bounds = {0, len(sources)}
    for number, source in enumerate(sources):
        if source.size >= BUNDLE_BYTES:
            bounds |= {number, number + 1}
        elif int(source.digest, 16) % BUNDLE_BYTES < source.size:
            bounds.add(number + 1)
    return sorted(bounds) if sources else [0, 0]


def _remove_abandoned_files() -> None:
    remove_abandoned(cache_folder())
    for path in cache_folder().glob("*.*.partial"):  # as release 0.2.0 named them
        with contextlib.suppress(OSError):
            path.unlink()
