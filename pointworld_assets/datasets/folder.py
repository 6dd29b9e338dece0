"""The output folder on disk, while a command writes it. `bucket.py` changes only where the bytes go."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pointworld_assets.clips.folder import RECIPE_FILE, REPORT, Folder, PartFacts
from pointworld_assets.clips.known_folders import note_folder
from pointworld_assets.clips.places import TarFile
from pointworld_assets.datasets.chunks import Chunk
from pointworld_assets.datasets.description import CLIPS_FILE, README, Description, Report
from pointworld_assets.engine.access import bare_row
from pointworld_assets.engine.history import remember, remember_as_it_is
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import mark_if_refused, refused_in
from pointworld_assets.tables.parquet import encode_table, read_rows
from pointworld_assets.tables.schemas import FOLDER_CLIPS, Row
from pointworld_assets.training.actions import NO_ACTIONS
from pointworld_assets.training.identity import id_of_samples, id_of_sums, labelled, sum_of_tar
from pointworld_assets.training.index import ACTIONS, INDEX, MIXTURE, SPLITS, TRAINER_SPLITS, TarIndex, tar_name
from pointworld_assets.training.opening import CHUNK_MARK, REFUSED_MARK, REPORT_FILE, UNFINISHED_MARK, ChunkMark
from pointworld_assets.upgrade import upgraded_part, upgraded_row
from pointworld_assets.workspace.errors import BlockedError, DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.files import Outputs, Staging, digest_file, digest_value, names_in, write_atomic
from pointworld_assets.workspace.home import Inputs, Receipt
from pointworld_assets.workspace.records import HOME_FORMAT
from pointworld_assets.workspace.text import some_of

_WRITER = "writer-"
ROWS = "rows"
"""In the bookkeeping, the folder with each part's rows of `clips.parquet`."""
RecipeFile = Callable[[Report | None, list[Row]], bytes]


class OutputFolder(Folder):
    def __init__(self, project: Project, root: Path, kind: str, chunk: Chunk) -> None:
        super().__init__(root, kind)
        self._project = project
        self._chunk = chunk
        self._defined = False
        self._recipe_file: RecipeFile | None = None
        self._has_new_recipe = False
        self._upgraded: dict[bytes, Receipt] = {}

    @property
    def disk_path(self) -> Path | None:
        """Where its tars take up room, unless they are uploaded."""
        return None if self.uploads else self.root

    @property
    def is_described(self) -> bool:
        return self.receipt(REPORT, REPORT) is not None

    @property
    def recipe_address(self) -> str:
        return f"{self.address}/{self.recipe_name}"

    def part(self, name: str) -> Receipt | None:
        receipt = super().part(name)
        if not receipt or receipt.format == HOME_FORMAT:
            return receipt
        if (stored := receipt.to_bytes()) not in self._upgraded:
            self._upgraded[stored] = upgraded_part(self._project.home, self, self._project.entries.get(name), receipt)
        return self._upgraded[stored]

    def facts(self, part: str) -> PartFacts:
        """Empty if it has no such part."""
        receipt = self.part(part)
        return receipt.facts_as(PartFacts) if receipt else PartFacts(clips={}, digests={})

    def size_of(self, part: str) -> int:
        return receipt.size if (receipt := self.part(part)) else 0

    def refused_clips(self) -> list[str]:
        """Those that the gate has refused since they were written."""
        project, parts = self._project, self.parts()
        return refused_in(self, (Shard(project, one) for one in project.entries if self.part_of(one) in parts))

    @contextmanager
    def claimed(
        self, command: Callable[[], list[str]], recipe_file: RecipeFile, request: object, layout: str, defined: bool
    ) -> Iterator[None]:
        """Around the writing. Only the chunks of one `request` may write at once.

        `command` writes it again, given its address. `defined` says that a file beside it in the home defines it.
        """
        self._recipe_file = recipe_file
        self._defined = defined
        self.require_usable()
        self._create()
        own = f"{_WRITER}{digest_value(request)[:16]}-"
        with ExitStack() as writing:
            with self.lock("claim"):
                if not all(name.startswith(own) for name in self._writers()):
                    raise PointWorldError(
                        f"Another command is writing other clips to {self.address}. "
                        "Wait for it, or choose another folder."
                    )
                writing.enter_context(self.lock(f"{own}{self._chunk.number}"))
            self.refresh()
            self.command = [*command(), self.address]
            self.sweep()
            if self.is_described and not self.uploads:
                remember_as_it_is(self._project.home, Folder(self.root, self.kind))
            if not self.scopes():
                self._begin_change()
            for split in TRAINER_SPLITS if layout == "wds" else ():
                (self.root / split).mkdir(exist_ok=True)
            note_folder(self._project.home, self, defined)
            yield

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Around work beside which no command may write the folder."""
        with self.lock("claim"):
            if self._writers():
                raise PointWorldError(f"Another command is writing {self.address}. Wait for it, or stop it.")
            yield

    def _writers(self) -> list[str]:
        """The locks of the commands that are writing it. Those that killed ones have left are removed."""
        for path in self.bookkeeping.glob(f"locks/{_WRITER}*"):
            if not self.is_locked(path.name):
                path.unlink(missing_ok=True)
        return [path.name for path in self.bookkeeping.glob(f"locks/{_WRITER}*")]

    def refresh(self) -> None:
        """Learn what other processes have written. A disk shows that by itself."""

    # Parts

    def is_current(self, part: str, inputs: Inputs) -> bool:
        """The only test of whether a part is finished. Not every older receipt states its TAR_SIZE."""
        receipt = self.part(part)
        return bool(receipt and receipt.inputs.items() <= inputs.items() and self._is_whole(part, receipt))

    def keep_part(self, part: str, inputs: Inputs, facts: PartFacts) -> None:
        """For a part whose files stay as they are."""
        with self.lock(part):
            if not (receipt := self.part(part)):
                raise self._changed_meanwhile(len(facts.clips))
            updated = receipt.with_facts(facts).model_copy(update={"inputs": inputs})
            if updated != self.receipt(part, self.kind):
                self.save_record(part, self.kind, updated)

    def publish_part(self, part: str, staging: Staging, inputs: Inputs, facts: PartFacts) -> None:
        """Its old files are retired, unless the new ones are the same."""
        with self.lock(part):
            old = self.part(part)
            data = {
                name: file for name, file in (old.outputs if old else {}).items() if not name.startswith(f"{ACTIONS}/")
            }
            if old and data == staging.outputs and self._is_whole(part, old) and self._is_undamaged(data):
                self.keep_part(part, inputs, facts)
                return
            staging.sync()
            self._begin_change()
            self._set_aside(part, staging.outputs)
            self.publish(part, self.kind, staging, inputs, facts, owns=self._owns(part))

    def keep_rows(self, part: str, rows: list[Row]) -> None:
        name, content = self._rows_name(part), encode_table(FOLDER_CLIPS, rows)
        if not (self.holds(name) and (self.root / name).read_bytes() == content):
            self.write(part, name, content)

    def rows(self, part: str) -> list[Row]:
        """Of the clips that the part holds. Another chunk may have kept them, from another home."""
        kept: dict[str, Row] = {}
        with suppress(DamagedError):
            kept = {row["clip_id"]: row for row in read_rows(self.root / self._rows_name(part))}
            kept = {clip_id: upgraded_row(self._project.home, row) for clip_id, row in kept.items()}
        rows, facts = [], self.facts(part)
        for clip_id, split in facts.clips.items():
            row = kept.get(clip_id) or bare_row(None if part == MIXTURE else part, clip_id)
            rows.append(row | {"split": split, "clip_digest": facts.digests[clip_id]})
        return sorted(rows, key=lambda row: (row["shard_id"] or "", row["episode_uuid"], row["start_frame"]))

    def _is_whole(self, part: str, receipt: Receipt) -> bool:
        """A copy over an older version leaves that one's last tars, or its other episodes."""
        counts = Counter(name.partition("/")[0] for name in receipt.outputs)
        has_more = any(self.holds(tar_name("", split, part, counts[split])) for split in SPLITS)
        return not (has_more or self._unlisted_flows(part) or self.why_unsound(receipt))

    def _is_undamaged(self, files: Outputs) -> bool:
        return not self.uploads and all(digest_file(self.root / name) == digest for name, (_, digest) in files.items())

    def _unlisted_flows(self, part: str) -> list[str]:
        entry = self._project.entries.get(part)
        return self.unlisted_flows(part, entry.episodes) if entry else []

    def _rows_name(self, part: str) -> str:
        return f"{self.bookkeeping.name}/{ROWS}/{part}.parquet"

    # The end

    def finish_chunk(self, choice: object, parts: Collection[str]) -> bool:
        """Note that this chunk of the `choice` has written these parts. Returns whether every chunk has run."""
        number, count = self._chunk
        tars = [file for part in parts for file in self.live_files(part) if isinstance(file, TarFile)]
        own = f"{CHUNK_MARK}{number}-of-{count}-{digest_value(choice)[:16]}"
        self._mark(own, ChunkMark(tars={self._name_of(tar): tar.index.digest for tar in tars}).to_bytes())
        self.delete(f"{UNFINISHED_MARK}{number}")
        self.refresh()  # After the mark, so that of two chunks that end together, one sees the other.
        others = set(self._matching(f"{CHUNK_MARK}*-of-{count}-*")) - set(self._matching(f"{CHUNK_MARK}{number}-*"))
        for name in set(self._matching(f"{CHUNK_MARK}*")) - others - {own}:
            self.delete(name)
        return len(others) + 1 == count

    def ask_the_gate(self) -> None:
        """Bring its marks up to date, and let the home know what it holds now."""
        note_folder(self._project.home, self, self._defined)
        mark_if_refused(self._project, self)

    def seal(self, description: Description, clip_ids: Collection[str], whole: bool) -> None:
        """Write the report and the files beside it. If it is `whole`, readers may open the folder from now on."""
        if whole and (marks := self._matching(f"{REFUSED_MARK}*")):
            raise BlockedError(
                f"{self.address} holds clips that a gate has refused, as {some_of(marks)} there says. "
                "Run the command again, with the home of that gate."
            )
        gaps = sum((Counter(part.added.gaps) for part in self.parts().values() if part and part.added), Counter())
        description.report["notes"] += [f"{count} {NO_ACTIONS.format(cause)}." for cause, count in gaps.items()]
        for split in SPLITS if description.report.get("output") == "h5" else ("val",):
            with suppress(OSError):  # The loader would take an empty one for a split with no samples.
                (self.root / split).rmdir()
        self._describe(description, clip_ids, whole)

    def _describe(self, description: Description, clip_ids: Collection[str], whole: bool) -> None:
        with self.lock(REPORT), self.staging(REPORT) as staging:
            parts = {name: receipt for name, receipt in self.parts().items() if receipt}
            rows = [row for name in parts for row in self.rows(name) if whole or row["clip_id"] in clip_ids]
            if changed := {row["clip_id"] for row in rows}.symmetric_difference(clip_ids):
                raise self._changed_meanwhile(len(changed))
            files = {name: file for receipt in parts.values() for name, file in receipt.outputs.items()}
            tars = sorted(name for name in files if name.endswith(".tar"))
            indexes, dataset_id = [], None
            if whole:
                indexes = self._indexes(tars)
                dataset_id = id_of_sums(map(sum_of_tar, indexes)) if indexes else id_of_samples(labelled(rows))
                description.report["tars"] = {name: index.digest for name, index in zip(tars, indexes, strict=True)}
            ours = self._description_files()
            theirs = [name for name in (CLIPS_FILE, README) if name not in ours and self.holds(name)]
            description.report["notes"] += [f"{name} is somebody else's file, and is left as it is." for name in theirs]
            for name, content in description.files(rows, dataset_id, digest_value(files)).items():
                if name not in theirs:
                    staging.write(name, content)
            self._write_recipe(description.report if whole else None, rows)
            self.publish(REPORT, REPORT, staging, {})
            remember(self._project.home, self, indexes, description.report)
            if whole:
                for name in (*self._matching(f"{CHUNK_MARK}*"), *self._matching(f"{UNFINISHED_MARK}*")):
                    self.delete(name)

    def _write_recipe(self, report: Report | None, rows: list[Row]) -> None:
        """No receipt lists it, since people edit it, and the command that finishes the folder needs it."""
        if self._recipe_file:
            if (name := self.recipe_name) == RECIPE_FILE and not self.holds(self.recipe_mark):
                self.write(REPORT, self.recipe_mark, b"")
            self.write(REPORT, name, self._recipe_file(report, rows))
            self._has_new_recipe = True

    def _description_files(self) -> Collection[str]:
        """Those that an earlier write made. A lost receipt is taken to have listed the usual ones."""
        if receipt := self.receipt(REPORT, REPORT):
            return receipt.outputs
        return (CLIPS_FILE, README, REPORT_FILE) if self.holds(REPORT_FILE) else ()

    def _changed_meanwhile(self, count: int) -> PointWorldError:
        return PointWorldError(
            f"The gate or another command changed {count} clips of {self.address} while it was being written. "
            "Run the command again."
        )

    # A bucket does the rest in its own way.

    def require_usable(self) -> None:
        folder = self.root
        # One listing, since another machine's chunk may be claiming the folder at this moment.
        names = names_in(folder) if folder.is_dir() else []
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} exists and is not a folder. Choose a new or empty folder.")
        if names and self.bookkeeping.name not in names:
            raise UsageError(f"{folder} is not empty and is not a {self.kind}'s folder. Choose a new or empty folder.")
        self._project.home.refuse_as_output(folder)

    def is_ours(self) -> bool:
        """Whether a command of its kind has written it."""
        return self.bookkeeping.is_dir()

    def close_to_readers(self) -> None:
        self._mark(f"{UNFINISHED_MARK}{self._chunk.number}")

    def listing(self) -> dict[str, int]:
        """The size of each file in it, by name. Locks are left out. Only our own subfolders may be links."""
        linked = (
            path for name in (*SPLITS, INDEX, ACTIONS, self.bookkeeping.name) if (path := self.root / name).is_symlink()
        )
        paths = (
            Path(parent, name) for top in (self.root, *linked) for parent, _, names in os.walk(top) for name in names
        )
        files = (path for path in paths if path.parent != self.bookkeeping / "locks")
        return {str(path.relative_to(self.root)): path.lstat().st_size for path in files}

    def erase(self, name: str) -> None:
        """Delete a file of `listing`."""
        self.delete(name)

    def remove_bookkeeping(self) -> None:
        shutil.rmtree(self.bookkeeping.resolve())
        self.bookkeeping.unlink(missing_ok=True)

    def _create(self) -> None:
        self.bookkeeping.mkdir(parents=True, exist_ok=True)

    def _begin_change(self) -> None:
        with self.lock(REPORT):
            self.close_to_readers()
            self.withdraw(REPORT, REPORT, self._description_files())
            if not self._has_new_recipe:
                self._write_recipe(None, [])

    def _indexes(self, tars: list[str]) -> list[TarIndex]:
        return [TarIndex(self.root / name) for name in tars]

    def _mark(self, name: str, content: bytes = b"") -> None:
        if content:
            write_atomic(self.root / name, content)
        else:
            (self.root / name).touch()
