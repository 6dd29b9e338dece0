"""Answers the page: saves its reviews, finds the clip that it moves to, and fetches in the background.

Each request names the clips that it means. So a slow line, a second tab or a restart cannot put a review on another.
"""

import threading
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any, Literal

from pydantic import BaseModel, Field

from pointworld_assets.datasets.fetched import fetch_episode
from pointworld_assets.droid.ids import PUBLISHED_CLIP_ID, episode_in
from pointworld_assets.tables.schemas import Row
from pointworld_assets.user_tables.reviews import Edit, read_reviews, save_reviews
from pointworld_assets.viewer import panel
from pointworld_assets.viewer.gallery import ClipView, Gallery
from pointworld_assets.workspace.errors import PointWorldError, RepeatingError, UsageError, explain
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.text import Listener, for_terminal, format_bytes
from pointworld_assets.workspace.workers import start

_SCOPE = "viewer"
_STATES = {None: "unreviewed", "keep": "kept", "reject": "rejected"}


class Change(Edit):
    home: str
    id: str | None = None
    """A page sends a change again if it got no answer."""


class Request(BaseModel):
    changes: list[Change] = Field(default_factory=list)
    at: str | None = None
    """The clip on screen."""
    step: int = 0
    leaves_episode: bool = False
    """The step passes over the other clips of this one's episode."""
    goto: str | None = None
    filter: Literal["all", "unreviewed", "kept", "rejected"] = "all"
    reviewed: str | None = None
    """The clip of the page's last verdict. A step back reaches it under any filter, so that a slip can be undone."""
    fetch: Literal["start", "cancel"] | None = None
    stage: str | None = None
    seen: str | None = None
    """Which drawing of the panel the page has."""


class _Place(Record):
    clip: str


class Fetch(Listener):
    """One episode's download, in a thread."""

    def __init__(self, gallery: Gallery, uuid: str) -> None:
        self.message, self.share, self.is_running, self.is_cancelled = f"Fetching {uuid}.", 0.0, True, False
        self._uuid = uuid
        self._project = gallery.project.renewed()
        self._project.listener = self
        start(self._run)

    def progress(self, label: str, done: int, total: int) -> None:
        if label.endswith(("fetch", "restore")):
            if self.is_cancelled:
                raise RepeatingError("It was cancelled.")
            self.message, self.share = f"{label}: {format_bytes(done)} of {format_bytes(total)}", done / max(total, 1)

    def _run(self) -> None:
        try:
            fetch_episode(self._project, self._uuid)
            self.message = f"Fetched {self._uuid}."
        except Exception as error:
            self.message = "The fetch was cancelled." if self.is_cancelled else explain(error)
        self.is_running = False


class Session:
    """`asked` is what the command was given. The same request opens where it was left."""

    def __init__(self, gallery: Gallery, chosen: list[str], asked: object = None) -> None:
        self._gallery = gallery
        self._home = gallery.project.home
        self._chosen = list(chosen)
        self._place_name = f"place.{digest_value(asked)}"
        self._fetch: Fetch | None = None
        self._lock = threading.Lock()
        self._can_review = self._home.root.is_dir() and self._home.writable
        self._saved: set[str] = set()
        self._episode_clips: dict[str, list[str]] = {}
        reviewed = set(map(episode_in, read_reviews(self._home)))  # Damage is told at once.
        for uuid in reviewed.intersection(chosen):
            with suppress(PointWorldError):  # It may have left the release.
                self._spell_out(self._chosen.index(uuid))

    def answer(self, request: Request, on_stage: str | None = None) -> tuple[dict[str, Any], ClipView | None]:
        """Also gives the clip's view if the panel or the stage, which shows `on_stage`, needs a new one."""
        for change in request.changes:
            self._require_sound(change)
        with self._lock:
            if new := [change for change in request.changes if change.id not in self._saved]:
                save_reviews(self._home, new)
                self._saved.update(change.id for change in new if change.id)
        reviews = read_reviews(self._home)
        with self._lock:
            fetch = self._steer_fetch(request)
            place, notice = self._move(request, reviews)
            clip_id, count = self._chosen[place], len(self._chosen)
            counts = Counter(_STATES[reviews.get(one, {}).get("review")] for one in self._chosen)
        drawing = f"{clip_id} {id(fetch) if fetch and not fetch.is_running else ''}"  # A fetch that ends changes it.
        view = self._gallery.look(clip_id) if request.seen != drawing or on_stage not in (None, clip_id) else None
        if clip_id != request.at and self._can_review:
            with suppress(OSError):
                self._home.save_record(_SCOPE, self._place_name, _Place(clip=clip_id))
        answer = {
            "home": for_terminal(self._home.root),
            "search": self._place_name,
            "clip": clip_id,
            "number": place + 1,
            "counts": {"all": count, **{state: counts[state] for state in _STATES.values()}},
            "notice": notice,
            "episode": {one: reviews.get(one, {}).get("review") for one in self._clips_beside(clip_id)},
            "notes": {one: reviews.get(one, {}).get("note") or "" for one in (clip_id, request.reviewed) if one},
            "cannot_review": self._why_no_review(clip_id),
            "fetch": fetch and {"message": fetch.message, "share": fetch.share, "running": fetch.is_running},
            "drawing": drawing,
            "panel": view
            and {
                "banners": panel.banners(view),
                "facts": panel.facts(view),
                "can_fetch": view.can_fetch,
                "is_empty": not view.fields,
            },
        }
        return answer, view

    def _require_sound(self, change: Change) -> None:
        if change.home != for_terminal(self._home.root):
            raise UsageError(f"This page has reviews for {change.home}. Start the viewer with that home to save them.")
        if cause := self._why_no_review(change.clip):
            raise UsageError(cause)
        if change.column == "review" and change.value not in _STATES:
            raise UsageError(f"A review cannot be {change.value!r}.")

    def _clips_beside(self, clip_id: str) -> list[str]:
        """All those of its episode, whether they were chosen or not."""
        if (uuid := episode_in(clip_id)) == clip_id:
            return []
        if uuid not in self._episode_clips:
            self._episode_clips[uuid] = []
            with suppress(PointWorldError):  # The panel says why.
                self._episode_clips[uuid] = self._gallery.clips_of(uuid)
        return list(dict.fromkeys([*self._episode_clips[uuid], clip_id]))

    def _why_no_review(self, clip_id: str) -> str | None:
        if not self._can_review:
            return "Reviews need a home that you may write to. Give one with --home."
        return None if PUBLISHED_CLIP_ID.fullmatch(clip_id) else "Only a clip can be reviewed."

    def _steer_fetch(self, request: Request) -> Fetch | None:
        if self._fetch and self._fetch.is_running:
            self._fetch.is_cancelled |= request.fetch == "cancel"
        elif request.fetch == "start" and request.at in self._chosen and self._can_review:
            self._fetch = Fetch(self._gallery, episode_in(request.at))
        if self._fetch:
            self._episode_clips.clear()  # It may bring clips that were not known.
        return self._fetch

    def _move(self, request: Request, reviews: dict[str, Row]) -> tuple[int, str]:
        """The place to show, and what to say if that is not the one that was asked for."""
        saved = _Place.load_if_sound(self._home.receipt_path(_SCOPE, self._place_name))
        known = (self._find(one) for one in (request.at, saved and saved.clip) if one)
        place, notice = next((found for found in known if found is not None), 0), ""

        def passes(number: int) -> bool:
            clip_id = self._chosen[number]
            if request.step < 0 and clip_id == request.reviewed:
                return True
            if request.leaves_episode and episode_in(clip_id) == episode_in(self._chosen[place]):
                return False
            return request.filter in ("all", _STATES[reviews.get(clip_id, {}).get("review")])

        if request.goto is not None:
            found = self._find(request.goto) if request.goto else next(filter(passes, range(len(self._chosen))), None)
            lack = (
                f"{request.goto} is not among these {len(self._chosen)} clips."
                if request.goto
                else f"No clip is {request.filter}."
            )
            place, notice = (place, lack) if found is None else (found, "")
        elif request.step:
            onward = range(place + 1, len(self._chosen)) if request.step > 0 else range(place - 1, -1, -1)
            reached = list(islice(filter(passes, onward), abs(request.step)))
            kind = "clip" if request.filter == "all" else f"{request.filter} clip"
            if len(reached) < abs(request.step):
                notice = (
                    f"This is the end: no {kind} follows."
                    if request.step > 0
                    else f"This is the start: no {kind} comes before."
                )
            place = reached[-1] if reached else place
        self._spell_out(place)
        return place, notice

    def _spell_out(self, place: int) -> None:
        """An episode stands for its clips until they are known."""
        if (entry := self._chosen[place]) == episode_in(entry):
            self._chosen[place : place + 1] = self._gallery.clips_of(entry) or [entry]

    def _find(self, text: str) -> int | None:
        """By number, by id, or by the episode's uuid."""
        if (text := text.strip()).isdecimal() and len(text) < 10:
            return int(text) - 1 if 0 < int(text) <= len(self._chosen) else None
        with suppress(ValueError):
            return self._chosen.index(text)
        named = self._gallery.project.tables.spelled(text)
        if (uuid := episode_in(named)) in self._chosen:
            self._spell_out(self._chosen.index(uuid))
        return next((n for n, one in enumerate(self._chosen) if named in (one, episode_in(one)) or one == uuid), None)
