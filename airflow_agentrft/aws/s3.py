"""S3 URIs, and how objects are encrypted."""

import re

_SCHEME = "s3://"
# An access point's ARN may stand in place of the bucket, and holds one slash of its own.
_BUCKET_AND_KEY = re.compile(r"(arn:[^/]+/[^/]+|[^/]*)/?(.*)", re.DOTALL)


def is_s3_uri(uri: str) -> bool:
    return uri.startswith(_SCHEME)


def split_s3_uri(uri: str) -> tuple[str, str]:
    """The bucket and the key. Either may be empty. `#` and `?` are ordinary characters of a key."""
    parts = _BUCKET_AND_KEY.fullmatch(uri.removeprefix(_SCHEME))
    assert parts is not None
    return parts[1], parts[2]


def encrypted_with(kms_key_id: str | None) -> dict[str, str]:
    """The arguments of an upload. Without a key, the bucket's own encryption applies."""
    return {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key_id} if kms_key_id else {}
