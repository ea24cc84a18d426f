"""The `cachedoctor` command, and `python -m cachedoctor`."""

import gc


def main() -> None:
    # Start-up makes many objects and no garbage.
    gc.set_threshold(50_000)
    # Loading takes long enough for a Ctrl-C to land in it.
    try:
        from cachedoctor.cli import main as cli
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    cli.main()


if __name__ == "__main__":
    main()
