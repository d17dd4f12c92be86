"""Tells whether a request was signed with the service's own secret key.

Other users of the machine, and web pages, can reach a loopback port. So whatever runs code asks for this.
"""

import hashlib
import hmac
import re

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from airflow_agentrft.local.service.errors import ApiError
from airflow_agentrft.local.service.http.wire import Request

_SIGNATURE = re.compile(r"SignedHeaders=([^,]+), ?Signature=([0-9a-f]{64})$")


def require_signature(request: Request, secret_key: str) -> None:
    if not _is_signed_with(request, secret_key):
        raise ApiError(
            "InvalidSignatureException",
            "The local service runs code only for a caller that holds the secret key that it made at its start."
            " Sign with AWS_SECRET_ACCESS_KEY from its `env`.",
            403,
        )


def _is_signed_with(request: Request, secret_key: str) -> bool:
    claimed = _SIGNATURE.search(request.headers.get("authorization", ""))
    body_hash = hashlib.sha256(request.body).hexdigest()
    # botocore signs the hash in this header if there is one, so it must be the body's.
    if not claimed or request.headers.get("x-amz-content-sha256", body_hash) != body_hash:
        return False
    headers = {name: request.headers.get(name, "") for name in claimed[1].split(";")}
    arrived = AWSRequest(request.method, f"http://127.0.0.1{request.path}?{request.query}", headers, request.body)
    arrived.context["timestamp"] = request.headers.get("x-amz-date", "")
    signer = SigV4Auth(Credentials(request.access_key, secret_key), request.service, request.region)
    expected = signer.signature(signer.string_to_sign(arrived, signer.canonical_request(arrived)), arrived)
    return hmac.compare_digest(expected, claimed[2])
