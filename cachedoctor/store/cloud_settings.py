"""What the environment says about a bucket: who asks, at which endpoint, and through what."""

import configparser
import contextlib
import importlib
import json
import os
import re
from collections.abc import Iterator
from datetime import timezone
from typing import Any

from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.system import files

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
# obstore reads these too, but forgets them all when it is given any client option.
_CLIENT_OPTIONS = (
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "read_timeout",
)
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
# With the first of these alone, obstore would take the instance's role in silence.
_PAIRS = {
    "AWS_ACCESS_KEY_ID": "AWS_SECRET_ACCESS_KEY",
    "AWS_WEB_IDENTITY_TOKEN_FILE": "AWS_ROLE_ARN",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI": "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
}
_IDENTITY_IN_PROFILE = re.compile("aws_access_key_id|credential_process|role_arn|sso_.*")
CREDENTIALS = {
    "s3": "AWS_PROFILE, or AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"
_GOOGLE_IDENTITIES = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SKIP_SIGNATURE",
)
_READ_BY_OBSTORE = ("service_account", "authorized_user")
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def settings_for(scheme: str, url: str) -> dict[str, Any]:
    """Return the keywords for obstore's `from_url`, or raise if the environment is unclear."""
    _refuse_line_breaks()
    named = {name: os.environ.get(_PREFIXES[scheme] + name.upper()) for name in _CLIENT_OPTIONS}
    client: dict[str, Any] = {name: value for name, value in named.items() if value}
    settings: dict[str, Any] = {"client_options": client}
    if scheme != "s3":
        return settings | (_google_identity(url) if scheme == "gs" else {})
    if endpoint := _s3_endpoint():
        client["allow_http"] = endpoint.startswith("http://")
        settings["endpoint"] = endpoint
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        with as_error("Check AWS_CA_BUNDLE."), open(bundle, "rb") as file:
            client["root_certificate"] = file.read()
    return settings | _s3_identity(url)


@contextlib.contextmanager
def without_empty_variables() -> Iterator[None]:
    """Hide the vendors' empty variables, as unset secrets leave them. obstore panics at some."""
    prefixes = tuple(_PREFIXES.values())
    empty = [name for name, value in os.environ.items() if name.startswith(prefixes) and not value]
    for name in empty:
        del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(dict.fromkeys(empty, ""))


def _refuse_line_breaks() -> None:
    """Raise if a credential has a line break or another unprintable character.

    A secret that was read from a file often ends with one, and obstore panics at it.
    """
    for name, value in os.environ.items():
        is_secret = re.fullmatch(r"(AWS|AZURE)_\w*(KEY|KEY_ID|TOKEN|REGION)", name)
        if is_secret and not value.isprintable():
            raise CacheDoctorError(f"{name} has a line break or the like in it. Take that out.")


def _s3_endpoint() -> str | None:
    endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS)), None)
    if endpoint and not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", endpoint):
        raise CacheDoctorError(
            "AWS_ENDPOINT_URL is no plain URL. Write it as https://HOST or http://HOST:PORT."
        )
    return endpoint


def _s3_identity(url: str) -> dict[str, Any]:
    """Choose who asks, in the order of AWS's own tools. With no keyword, obstore finds them."""
    is_set = os.environ.get
    if not is_set("AWS_ACCESS_KEY_ID") and (is_set("AWS_PROFILE") or _has_default_profile()):
        return _from_profile(url)
    for first, second in _PAIRS.items():
        if is_set(first):
            if not is_set(second):
                raise CacheDoctorError(f"Cannot open {url}: {first} is set, and {second} is not.")
            return {}
    needs_no_role = _is_true("AWS_SKIP_SIGNATURE") or is_set(
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"
    )
    # obstore asks the instance's metadata service even if that is turned off.
    if _is_true("AWS_EC2_METADATA_DISABLED") and not needs_no_role:
        raise CacheDoctorError(
            f"Cannot open {url}: no credentials were found. Set {CREDENTIALS['s3']}."
        )
    return {}


def _is_true(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


def _has_default_profile() -> bool:
    """Tell whether AWS's files give the default profile an identity, and not only a region."""
    if os.environ.get("AWS_WEB_IDENTITY_TOKEN_FILE") or _is_true("AWS_SKIP_SIGNATURE"):
        return False
    names = (("AWS_SHARED_CREDENTIALS_FILE", "credentials"), ("AWS_CONFIG_FILE", "config"))
    paths = [os.path.expanduser(os.environ.get(name) or f"~/.aws/{file}") for name, file in names]
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(paths)
    except (configparser.Error, UnicodeError):
        # boto3 will name the file.
        return True
    return "default" in parser and any(map(_IDENTITY_IN_PROFILE.fullmatch, parser["default"]))


def _from_profile(url: str) -> dict[str, Any]:
    """Have boto3 read a profile, which may use keys, SSO, a role or a process."""
    who = f"the AWS profile {os.environ.get('AWS_PROFILE') or 'default'}"
    try:
        import boto3
        import botocore.session
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise CacheDoctorError(
            f"Cannot open {url}: {who} needs boto3. Install cachedoctor with its `cloud` extra."
        ) from None
    try:
        session = botocore.session.Session()
        # A profile that has no identity must not pass for the host's.
        for fallback in ("container-role", "iam-role"):
            session.get_component("credential_provider").remove(fallback)
        provider = Boto3CredentialProvider(boto3.Session(botocore_session=session))
        provider()
    except Exception as error:
        # The message of a credential process may hold a secret.
        raise CacheDoctorError(
            f"Cannot open {url}: {who} gives no credentials ({type(error).__name__}). "
            "Check it with `aws sts get-caller-identity`, or sign in with `aws sso login`."
        ) from None
    if region := os.environ.get("AWS_REGION"):
        provider.config["region"] = region
    return {"credential_provider": provider}


def _google_identity(url: str) -> dict[str, Any]:
    """Have google-auth read the credentials that obstore cannot, such as a federation's."""
    named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    path = named or os.path.expanduser(_GCLOUD_LOGIN)
    has_other = any(os.environ.get(name) for name in _GOOGLE_IDENTITIES)
    if not named and (has_other or not os.path.exists(path)):
        return {}
    try:
        with as_error("Check GOOGLE_APPLICATION_CREDENTIALS."), open(path, "rb") as file:
            document = json.loads(file.read(files.MAX_JSON))
        kind = document["type"]
    except (ValueError, LookupError, TypeError):
        raise CacheDoctorError(f"Cannot open {url}: {path} holds no Google credentials.") from None
    return {} if kind in _READ_BY_OBSTORE else _from_google_auth(url, path)


def _from_google_auth(url: str, path: str) -> dict[str, Any]:
    try:
        auth = importlib.import_module("google.auth")
        from google.auth.transport.requests import Request
    except ImportError:
        raise CacheDoctorError(
            f"Cannot open {url}: {path} needs google-auth. Install our `cloud` extra."
        ) from None
    try:
        # It reads that same file. Given the scopes, it would ask a further service for the project.
        loaded = auth.default()[0]
        credentials = auth.credentials.with_scopes_if_required(loaded, _GOOGLE_SCOPES)
        credentials.refresh(Request())
    except Exception as error:
        raise CacheDoctorError(
            f"Cannot open {url}: {path} gives no credentials ({type(error).__name__}). "
            "Check it with `gcloud auth application-default print-access-token`."
        ) from None

    def token() -> dict[str, Any]:
        if not credentials.valid:
            credentials.refresh(Request())
        expiry = credentials.expiry and credentials.expiry.replace(tzinfo=timezone.utc)
        return {"token": credentials.token, "expires_at": expiry}

    return {"credential_provider": token}
