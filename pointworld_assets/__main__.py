import sys

from pointworld_assets.workspace.install import is_light, needs_full_install


def main() -> None:
    if is_light():
        print(needs_full_install("The command"), file=sys.stderr)
        sys.exit(2)
    from pointworld_assets import cli

    cli.main()


if __name__ == "__main__":
    main()
