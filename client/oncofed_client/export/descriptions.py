"""What the words of a series description say about weighting, contrast agent and phase."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Weighting = Literal["t1", "t2", "flair", "diffusion", "other", "unknown"]
DixonComponent = Literal["water", "in-phase", "fat or opposed-phase", ""]

_AGENT = (
    r"(?:contrast\w*|kontrast\w*|(?<![a-z])(?:gd|gad\w*|ce|km|mdc|cte|con|inj(?:ect\w*)?|iv)(?![a-z])"
    r"|dotarem|magnevist|[mp]\w+hance|omniscan|clariscan)"
)
_NEGATION = r"(?:no|non|without|w ?/? ?o|ohne|sans|sin|sem|senza|zonder|utan|uten|uden|bez)"
_BEFORE = r"(?:pre|prae?|vor|avant|voor|antes(?: de)?|before)"
_UNENHANCED = re.compile(
    rf"(?<![a-z])(?:{_NEGATION}|{_BEFORE}) ?(?:iv )?(?:{_AGENT}|gad\w*|gd|km|con|c\b|enh\w*)"
    rf"|\b{_NEGATION}$|(?<![a-z])pre(?![a-z]| ?(?:op|surg|scan|sat|rt\b))|\bs/c\b|\bnc\b"
    r"|nati[vf]\w*|\bplain\b|\bunenh\w*|\bmask\b|平扫|単純|造影前"
)
_ENHANCED = re.compile(
    rf"{_AGENT}|post(?!er| ?(?:op|surg|fos|proc|rt\b|radi|bx|biop))(?:gad\w*|gd|con\w*)?"
    r"|\+ ?c\b|\bc ?\+|(?<=t1) ?c\b|\benh\w*|\b(?:w/|with)$|\bc/c\b|\bdelay\w*|\blate\b|增强|造影"
)
# GE prefixes each phase after the mask with "Ph1/"; sites write "1st pass" or "post 1".
_POST_NUMBER = re.compile(
    r"\bph ?(\d+)\b|\b(\d+)(?:st|nd|rd|th)\b|post ?#?(\d{1,2})\b(?![.,]| ?(?:mm|min|s\b|sec))"
    r"|\b(first|second|third)\b"
)
_PHASE_COUNTS = re.compile(r"\b([1-3]) ?\+ ?(\d{1,2})\b")
_ORDINAL_WORDS = {"first": 1, "second": 2, "third": 3}
_DYNAMIC = re.compile(r"dyn|\bdce|multi ?ph|\bmph?\b|\bpass\b|\bphase ?\d|\bdisco\b|twist|4d")
_PHASE_WORDS = re.compile(r"\b(?:pass|phase|mph?|multi ?phase|min|sec|tt|[\d.]+(?:s|min)?)\b")
_COMPUTED = re.compile(
    r"(?<![a-z])sub(?![a-z])|subtr|sottr|soustr|\bresta\b|(?<![a-z])(?:mip|minip|adc|eadc|map)s?\b"
    r"|mapping|\b(?:pei|ttp|mtt|r?cb[vf]|ser|pha)\b|wash ?(?:in|out)|\(\d[^)]*\) \(\d[^)]*\)"
)
_T1 = re.compile(r"t1(?!\d)|mp2? ?rage|spgr|bravo|vibe|vibrant|thrive|\blava\b|\bbliss\b")
_T2 = re.compile(r"t2(?!\d)")
_FLAIR = re.compile(r"flair|tirm|dark ?fluid|\bda fl\b")
_DIFFUSION = re.compile(r"dwi|\bdti|\bdw\b|diff|difus|resolve|trace|\bb ?=? ?(?:0|\d+0)\b")
_GRADIENT_ECHO = re.compile(r"\b(?:gre?|ffe|fe|fl[23]d\w*|flash|mpgr|me[23]d)\b|ha?emo")
_OTHER = re.compile(
    r"t2w? ?(?:\*|star)|\bswi|swan|medic|\bmerge\b|fsbb|stir|\bdir\b|\btof|\bmr[av]\b|angio|ciss"
    r"|ci3d|fiesta|trufi|\bb[ft]fe\b|perf|\bdsc\b|\bp?c?asl\b|bold|fmri|\bcal\b|calib|ref ?scan"
    r"|\bloc\b|3 ?pl|smartbr|silicon"
)
_WATER = re.compile(r"\bwater\b|dixon.* w$")
_IN_PHASE = re.compile(r"\bin ?phase\b|dixon.* (?:in|ip)$")
_FAT_OR_OPPOSED = re.compile(r"^fat:|\bfat only|\b(?:out|opp) ?phase\b|dixon.* (?:f|fat|opp?)$")


@dataclass(frozen=True)
class Description:
    weighting: Weighting
    is_enhanced: bool | None  # None if it says neither, or both
    post_number: int | None  # 1 for "Ph1/", "1st pass" and "post 1"
    phase_counts: tuple[int, int] | None  # before and after the injection, as in "1+5"
    is_dynamic: bool
    is_computed: bool  # a subtraction, projection or parameter map
    dixon_component: DixonComponent
    stem: frozenset[str]  # the words that all phases of one protocol share


@lru_cache(maxsize=4096)
def parse_description(description: str) -> Description:
    text = _normalize(description)
    remainder, unenhanced_count = _UNENHANCED.subn(" ", text)
    post_number = _parse_post_number(remainder)
    remainder, enhanced_count = _ENHANCED.subn(" ", _POST_NUMBER.sub(" ", remainder))
    says_enhanced = bool(enhanced_count or post_number)
    counts = _PHASE_COUNTS.search(text)
    return Description(
        weighting=_parse_weighting(text),
        is_enhanced=None if says_enhanced == bool(unenhanced_count) else says_enhanced,
        post_number=None if unenhanced_count else post_number,
        phase_counts=(int(counts[1]), int(counts[2])) if counts else None,
        is_dynamic=bool(_DYNAMIC.search(text)),
        is_computed=bool(_COMPUTED.search(text)),
        dixon_component=_parse_dixon_component(text),
        stem=frozenset(re.findall(r"\w+", _PHASE_WORDS.sub(" ", remainder))),
    )


def _normalize(description: str) -> str:
    """Return lower case without accents, with spaces as separators and "C-" as "pre"."""
    decomposed = unicodedata.normalize("NFKD", description.casefold())
    text = "".join(char for char in decomposed if not unicodedata.combining(char))
    text = re.sub(r"(?<![a-z+])c-(?!\w)|(?<![^ (])-c\b", " pre ", text.replace("_", " "))
    return " ".join(text.replace("-", " ").split())


def _parse_post_number(text: str) -> int | None:
    if (match := _POST_NUMBER.search(text)) is None:
        return None
    if (match[2] or match[4]) and not (_DYNAMIC.search(text) or _ENHANCED.search(text)):
        return None  # "T1 2nd attempt"
    word = next(filter(None, match.groups()))
    return _ORDINAL_WORDS.get(word) or int(word)


def _parse_weighting(text: str) -> Weighting:
    if _DIFFUSION.search(text):
        return "diffusion"
    if _OTHER.search(text):
        return "other"
    if _T1.search(text):
        return "t1"
    if _FLAIR.search(text):
        return "flair"
    if _T2.search(text):
        return "other" if _GRADIENT_ECHO.search(text) else "t2"
    return "unknown"


def _parse_dixon_component(text: str) -> DixonComponent:
    if _FAT_OR_OPPOSED.search(text):
        return "fat or opposed-phase"
    if _IN_PHASE.search(text):
        return "in-phase"
    return "water" if _WATER.search(text) else ""
