"""`fitcheck` and `python -m fitcheck`."""


def main() -> None:
    try:
        from fitcheck.cli.main import main as start

        start()
    except KeyboardInterrupt:  # While the command line itself was being imported.
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
