"""Preparing a cohort: every case judged alone, then the findings that span cases."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.manifest import Case
from oncofed_client.preparation.cache import Notes, Sample, VolumeCache, sample_of
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.preparation.workers import in_workers
from oncofed_client.source import Source

SAME_SCAN = "same scan under two ids"

Preprocessed = tuple[Sample, list[Finding]] | UnusableImageError


@dataclass(frozen=True, slots=True)
class PreparedCase:
    case: Case
    key: str  # in the cache; empty if rejected
    findings: tuple[Finding, ...] = ()
    rejection: str = ""
    patch_labels: bytes = b""  # of a slide
    tumor_area_mm2: float | None = None  # of a slide

    @property
    def images(self) -> list[tuple[str, int]]:
        """The key and label of each of the network's inputs."""
        patches = [(f"{self.key}:{n}", label) for n, label in enumerate(self.patch_labels)]
        return patches or [(self.key, self.case.label)]

    @property
    def status(self) -> str:
        return "rejected" if self.rejection else "flagged" if self.findings else "ok"

    @property
    def reason(self) -> str:
        return self.rejection or "; ".join(map(str, self.findings))

    @property
    def needs_acceptance(self) -> bool:
        """Whether the manifest's `accept` column decides if the case is used."""
        return any(finding.holds for finding in self.findings)

    @property
    def is_used(self) -> bool:
        return not self.rejection and (self.case.accepted or not self.needs_acceptance)


def prepare_cases(
    cases: Sequence[Case],
    recipe: Recipe,
    cache: VolumeCache,
    *,
    workers: int | None = None,
    advance: Callable[[], None] = lambda: None,
) -> list[PreparedCase]:
    """What the cache already holds is not made again."""
    prepared = []
    sharing: defaultdict[str, list[int]] = defaultdict(list)
    sources = (case.source for case in cases)
    results = in_workers(partial(_cached, recipe, cache), sources, _workers(recipe, workers))
    for case, result in zip(cases, results, strict=True):
        if isinstance(result, UnusableImageError):
            prepared.append(PreparedCase(case, "", rejection=str(result)))
        else:
            key, notes = result
            for fingerprint in set(notes.fingerprints):
                sharing[fingerprint].append(len(prepared))
            prepared.append(
                PreparedCase(
                    case,
                    key,
                    tuple(notes.findings),
                    patch_labels=bytes(notes.patch_labels),
                    tumor_area_mm2=notes.tumor_area_mm2,
                )
            )
        advance()
    for places in sharing.values():
        _flag_shared_scan(prepared, places)
    return prepared


def preprocess(
    sources: Iterable[Source], recipe: Recipe, workers: int | None = None
) -> Iterator[Preprocessed]:
    """The same inputs, without storing them."""
    return in_workers(partial(_uncached, recipe), sources, _workers(recipe, workers))


def _workers(recipe: Recipe, asked: int | None) -> int | None:
    return asked or (1 if recipe.nnunet else None)  # one nnU-Net fills a machine


def _cached(recipe: Recipe, cache: VolumeCache, source: Source) -> tuple[str, Notes]:
    found = recipe.find(source)
    key = found.key()
    notes = cache.notes(key) or cache.put(key, *found.process())
    return key, replace(notes, findings=[*notes.findings, *found.findings()])


def _uncached(recipe: Recipe, source: Source) -> tuple[Sample, list[Finding]]:
    found = recipe.find(source)
    processed, _ = found.process()
    return sample_of(processed), [*processed.findings, *found.findings()]


def _flag_shared_scan(prepared: list[PreparedCase], places: list[int]) -> None:
    """It holds no case back: under the privacy guarantee, no patient may displace another."""
    first = prepared[places[0]].case
    second = next(
        (c for c in (prepared[p].case for p in places) if c.patient != first.patient), None
    )
    for place in places if second else ():
        own = prepared[place]
        other = second if second and own.case.patient == first.patient else first
        text = f"also in row {other.row.number}; give both rows one patient_id, or remove one"
        findings = dict.fromkeys((Finding(SAME_SCAN, text, holds=False), *own.findings))
        prepared[place] = replace(own, findings=tuple(findings))
