"""Which headers still name a person. Only their keywords are reported, never their values."""

import re

from pydicom import Dataset

_NAMES = ("PatientName", "PatientBirthName", "OtherPatientNames", "PatientMotherBirthName")
_DETAILS = ("PatientBirthDate", "PatientAddress", "PatientTelephoneNumbers", "OtherPatientIDs")
_PLACEHOLDER = re.compile(
    r"\banon|de-?ident|\bdeid\b|removed|redacted|unknown|phantom|synthetic|^(none|test|x+|0+|1[89]000101)$",
    re.IGNORECASE,
)


def identifying_keywords(dataset: Dataset) -> tuple[str, ...]:
    found = []
    for keyword in (*_NAMES, *_DETAILS):
        value = str(dataset.get(keyword) or "").strip("^ ")
        is_code = keyword in _NAMES and (
            value == dataset.get("PatientID") or any(map(str.isdigit, value))
        )
        if value and not is_code and not _PLACEHOLDER.search(value):
            found.append(keyword)
    return tuple(found)
