"""`cachedoctor fingerprint`."""

from cachedoctor.cli import options as o


def fingerprint(*, python: o.Python = None) -> None:
    """Print what `pull` goes by on this host, as JSON.

    \b
    Examples:
      cachedoctor fingerprint > h100.json
      cachedoctor pull s3://bucket/kernels --fingerprint h100.json     where there is no GPU
    """
    import json

    from cachedoctor.store.connect import fingerprint

    print(json.dumps(fingerprint(python=python).to_json(), indent=2))
