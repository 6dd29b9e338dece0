"""Tells the full install from the light one, which `loader/` builds with only the packages that the loader needs."""

from importlib.util import find_spec


def is_light() -> bool:
    return not find_spec("pointworld_assets.cli")


def needs_full_install(what: str) -> str:
    return (
        f"{what} needs the full pointworld-assets, not only its loader. In the checkout, on Python 3.11+: pip install ."
    )
