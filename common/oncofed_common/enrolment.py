"""What a site and the coordinator exchange before a study, by any channel: none of it is secret."""

from base64 import b64decode, b64encode
from typing import Self

from pydantic import model_validator

from oncofed_common.documents import Document
from oncofed_common.hashing import digest
from oncofed_common.keys import SigningKey, is_signed_by, sign
from oncofed_common.study import Member

REQUEST_FILE = "request.toml"
# An invitation is a folder of these two.
STUDY_FILE = "study.toml"
CERTIFICATE_FILE = "certificate.pem"


class EnrolmentRequest(Document):
    member: Member
    signature: str  # base64; shows that the site holds the key that it names

    @classmethod
    def signed(cls, member: Member, key: SigningKey) -> Self:
        return cls(member=member, signature=b64encode(sign(key, member_digest(member))).decode())

    @model_validator(mode="after")
    def _is_unchanged(self) -> Self:
        statement = member_digest(self.member)
        if not is_signed_by(self.member.signing_key, statement, b64decode(self.signature)):
            raise ValueError("it was changed after the site signed it. Ask for it again")
        return self


def member_digest(member: Member) -> bytes:
    return digest("member", member.name, member.signing_key, member.box_key, member.evaluates_only)


def fingerprint(hashed: bytes) -> str:
    """128 bits, grouped to be read out over the telephone."""
    return hashed[:16].hex("-", 2)
