"""Says what a subset or a snapshot is made of, under which licence, and how to cite it."""

from collections.abc import Mapping, Sequence

from pointworld_assets.workspace.text import for_terminal


def describe_data(
    facts: Mapping[str, object], revision: str, settings: Mapping[str, object], licences: Sequence[str], synthetic: bool
) -> str:
    """As Markdown that also reads well in a terminal. The user's text is inert in its indented block."""
    listed = {**facts, "revision": revision, **{name.upper(): value for name, value in sorted(settings.items())}}
    block = "\n".join(f"    {name}: {for_terminal(value)}" for name, value in listed.items() if value is not None)
    terms = (
        "The data is synthetic: none of it comes from the real release."
        if synthetic
        else "PointWorld-DROID is under the NVIDIA License, which allows non-commercial use only."
    )
    return f"""{block}

## Licence

{terms} A copy that you pass on must carry {for_terminal(" and ".join(licences)) or "the release's licence"}.
The robot recordings and the language instructions are the DROID project's.

## Citation

    NVIDIA. PointWorld-DROID, revision {for_terminal(revision)}. Hugging Face dataset nvidia/PointWorld-DROID.
    Made from DROID: A Large-Scale In-The-Wild Robot Manipulation Dataset, by the DROID team.
"""
