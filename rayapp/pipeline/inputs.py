"""What every verb that reads a recipe does first: check the recipe, get the shards."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import replace

from rayapp import storage
from rayapp.cluster import Cluster, connect
from rayapp.data.languages.rules import markers_of
from rayapp.data.megatron.sources import found_again, open_in_place, with_splits
from rayapp.data.prepare.preparation import FooterCache, Preparation
from rayapp.data.prepare.source_warnings import file_warnings, notes_on_text
from rayapp.data.prepare.sources import curatable, cut_sources, refuse_leaks, to_tokenize
from rayapp.data.prepare.tasks import cannot_rebuild, write_shard
from rayapp.data.read.files import SourceFiles, find_sources
from rayapp.data.shards.corpus import Corpus, SourceShards
from rayapp.data.shards.example_notes import describe_rows
from rayapp.data.shards.example_rows import with_rows
from rayapp.data.shards.sequences import WORD
from rayapp.data.shards.shard_file import Footer, body_bytes, shard_name, token_dtype
from rayapp.data.tokenize.chat_encoding import chat_encoder
from rayapp.data.tokenize.tokenizer import (
    StoredTokenizer,
    is_intact,
    store_trained,
    with_markers,
    with_special_tokens,
)
from rayapp.errors import UserError
from rayapp.generation.prompts import sample_prompts
from rayapp.models.preflight import preflight, preflight_all, preflight_branch
from rayapp.pipeline.branching import branch_notes, changed_input_notes, with_branch_point
from rayapp.pipeline.chat import with_recipes_chat
from rayapp.pipeline.held_out import ancestors, keeping_held_out, unknown_run_notes
from rayapp.pipeline.locating import with_located_model, with_located_tokenizer
from rayapp.pipeline.measuring import Measuring, measure
from rayapp.pipeline.selecting import Selecting
from rayapp.pipeline.stored_tasks import intact_files, with_progress
from rayapp.pipeline.teachers import require_teachers_vocabulary
from rayapp.recipe import Recipe, TrainedTokenizer
from rayapp.recipe.functions import load_function
from rayapp.reporting.curation import curation_notes
from rayapp.reporting.progress import Progress
from rayapp.runs.changes import config_changes, model_change
from rayapp.runs.folder import Frozen, RunFolder
from rayapp.runs.start import Start

# Starting Ray takes longer than tokenizing this much.
_PREVIEW_IN_PROCESS_BYTES = 128 << 20
# Measuring a byte takes about this many times as long.
_MEASURING_COST = 4
_ANY_ROWS = 1 << 20


def model_refusals(recipes: list[Recipe], tokens_folder: str) -> list[str | None]:
    answers = preflight_all(list(map(with_located_tokenizer, recipes)), tokens_folder)
    return [answer if isinstance(answer, str) else None for answer in answers]


def require_parents_weights_fit(recipe: Recipe, start: Start) -> None:
    if start.frozen and start.branches and config_changes(start.frozen.recipe, recipe):
        preflight_branch(with_located_model(recipe), start.frozen.recipe.model)


class Inputs:
    """A recipe's data, checked as far as it can be before Ray starts. A resumed run keeps its shards."""

    def __init__(
        self,
        recipe: Recipe,
        start: Start,
        progress: Progress,
        needs_weights: bool = True,
        listed: dict[str, SourceFiles] | None = None,
        also_curated: Collection[str] = (),
    ) -> None:
        """`listed` are the sources' files, if the caller has listed them, and gives the warnings itself.

        The sources in `also_curated` are held out as curated ones are, even if they have no rule.
        """
        self._recipe, self._start, self._progress = recipe, start, progress
        run, frozen, self._warns = start.run, start.frozen, not listed
        require_parents_weights_fit(recipe, start)
        if frozen and model_change(frozen.recipe, recipe):
            frozen = None
        self._frozen = _unchanged_sources(frozen, recipe, start.branches, also_curated) if frozen else {}
        stored = _intact_files(run, frozen)
        tokenizer = inherited = (
            _inherited_tokenizer(frozen, start, recipe.model.trust_remote_code) if frozen else None
        )
        retrains = not inherited and isinstance(recipe.tokenizer, TrainedTokenizer)  # On all of the text.
        self._present = {
            name: source for name, source in self._frozen.items() if not (retrains or _absent(source, stored))
        }
        curated = {
            *recipe.data.curated,
            *also_curated,
            *(name for name, one in self._frozen.items() if one.curation),
        }
        if recipe.data.deduplicate and curated - self._present.keys():  # Copies are found among all sources.
            self._present = {}
        if listed:
            files = {name: one for name, one in listed.items() if name not in self._present}
        else:
            files = self._find_files(stored, run, frozen)
            for warning in file_warnings(recipe.data, files):
                progress.note(f"Warning: {warning}")

        if frozen and start.branches:
            for note in changed_input_notes(list(self._frozen), frozen, run):
                progress.note(note)
        refuse_leaks(recipe.data, files, self._present)
        self._present |= {
            name: open_in_place(name, one, recipe) for name, one in files.items() if one.in_place
        }

        if tokenizer is None:
            tokenizer = preflight(with_located_tokenizer(recipe), run.tokens_folder, needs_weights)
        pieces = cut_sources(
            recipe, {name: one for name, one in files.items() if not one.in_place}, run.tokens_folder
        )
        # A begun run's sources come first, as they have kept their copies already.
        names = [name for name in self._frozen | recipe.data.sources if name in curated and name in files]
        names = curatable(recipe.data, names, files, progress.note)
        self.measuring = Measuring(recipe, names, pieces, run.tokens_folder) if names else None
        if tokenizer is None:
            _require_text(recipe)
            assert isinstance(recipe.tokenizer, TrainedTokenizer)
            samples = [some for (_, part), some in pieces.items() if part == "train" and some]
            tokenizer = store_trained(samples, recipe.tokenizer.train.vocab_size, run.tokens_folder)
        tokenizer = _completed_tokenizer(tokenizer, bool(inherited), recipe, run, frozen, progress)
        if not inherited:
            require_teachers_vocabulary(recipe, tokenizer, run.tokens_folder, progress.note)
        if prompts := recipe.train.samples:
            sample_prompts(prompts, chat_encoder(tokenizer, run.tokens_folder), recipe.data.sequence_length)
        self._run, self.tokenizer, self._stored = run, tokenizer, stored
        self._notes = notes_on_text(recipe, pieces, tokenizer, run.tokens_folder)
        begun = {name: source for name, source in self._frozen.items() if (name, "train") in pieces}
        self._preparation = Preparation(
            to_tokenize(recipe.data, pieces, names), tokenizer, run.tokens_folder, stored, begun
        )
        self.pending_shards = len(self._preparation.pending)
        self.pending_bytes = sum(task.piece.size for task in self._preparation.pending)

    def _find_files(
        self, stored: dict[str, int], run: RunFolder, frozen: Frozen | None
    ) -> dict[str, SourceFiles]:
        data = self._recipe.data
        names = [name for name in data.sources if name not in self._present]
        try:
            return find_sources(data, names, run.storage_root)
        except UserError as error:
            if not (frozen and names and self._frozen.keys() >= set(names)):
                raise
            cause = f"its input cannot be read: {str(error).rstrip('.')}"
            for name in names:
                if file := _absent(self._frozen[name], stored):
                    uri = storage.join(run.tokens_folder, file)
                    raise cannot_rebuild(f"shards of {name}", run.tokens_folder, uri, cause) from None
            raise _lost_tokenizer(frozen, run, cause) from None

    def corpus(self, cluster: Cluster, written: dict[str, Footer] | None = None) -> Corpus:
        """Tokenizes and curates what is missing. The recipes of a sweep share `written`, the shards so far."""
        sources = self.shards(cluster, written)
        if self.measuring:
            measure([self.measuring], cluster, self._progress)
            for outcome, curation in Selecting(self.measuring, cluster, self._progress).outcomes(sources):
                sources[outcome.name] = outcome.selected(sources[outcome.name], curation)
                if outcome.name in self._frozen:
                    self._require_same_selections(outcome.name, sources[outcome.name])
        return self._assembled(sources | self._frozen | self._present)

    def shards(self, cluster: Cluster, written: dict[str, Footer] | None = None) -> dict[str, SourceShards]:
        """The shards of the sources that were listed, before any is curated."""
        preparation, written = self._preparation, {} if written is None else written
        preparation.leave_out(written)
        new = []
        if pending := preparation.pending:
            size = sum(task.piece.size for task in pending)
            self._progress.note(f"Tokenizing {size / 1e6:,.1f} MB into {self._run.tokens_folder}")
            self._progress.status.enter("tokenizing")
            made = cluster.map(write_shard, preparation.ready(cluster.map), preparation.sample_files)
            new = with_progress(made, "shard", len(pending), self._progress)
        written.update(new)
        sources = preparation.finish(new)
        for note in preparation.skip_notes:
            self._progress.note(note)
        return sources

    def _require_same_selections(self, name: str, now: SourceShards) -> None:
        rebuilt, folder = set(now.selections), self._run.tokens_folder
        for selection in self._frozen[name].selections:
            if not (selection in rebuilt or selection.is_in(self._stored)):
                raise cannot_rebuild(f"selection of {name}", folder, storage.join(folder, selection.file))

    def _assembled(self, sources: dict[str, SourceShards]) -> Corpus:
        recipe, start, note = self._recipe, self._start, self._progress.note
        if new := [name for name in recipe.data.sources if start.branches or name not in self._frozen]:
            earlier = ancestors(recipe, start)
            for remark in unknown_run_notes(recipe, start):
                note(remark)
            sources |= {name: keeping_held_out(name, sources[name], recipe, earlier, note) for name in new}
        in_rows = {name: self._in_rows(name, sources[name]) for name in recipe.data.sources}
        corpus = Corpus(self.tokenizer, in_rows, start.frozen.corpus.branch if start.frozen else None)
        if start.frozen and start.branches:
            corpus = with_branch_point(corpus, start.frozen, start.taken)
            for remark in branch_notes(recipe, corpus, start.frozen):
                note(remark)
        return corpus

    def _in_rows(self, name: str, source: SourceShards) -> SourceShards:
        if source.rows or name in self._preparation.of_examples:
            source = with_rows(name, source, self._recipe, self._run.tokens_folder, self._stored)
        if self._recipe.data.order != "rayapp":
            source = with_splits(source, self._recipe.data.split, self._run.tokens_folder)
        for remark in describe_rows(source.rows) if source.rows else ():
            among = " These include held-out ones, which no rule drops." * (
                source.splits_documents and remark.startswith("examples:")
            )
            self._progress.note(f"{name}: {remark}{among}")
        source = replace(source, notes=self._notes.get(name, source.notes))
        for note in (
            *source.notes,
            *(curation_notes(source.curation, self._warns) if source.curation else ()),
        ):
            self._progress.note(f"{name}: {note}")
        return source


def require_reward_functions(recipe: Recipe) -> None:
    for reward in recipe.train.grpo.rewards.values():
        if reward.function:
            load_function(reward.function)


def _require_text(recipe: Recipe) -> None:
    for name, source in recipe.data.sources.items():
        if source.format == "ids":
            raise UserError(f"data.sources.{name} holds tokens. Set 'tokenizer' to the one that made them.")


def preview_corpus(
    recipe: Recipe,
    start: Start,
    progress: Progress,
    local: bool,
    needs_weights: bool = True,
    listed: dict[str, SourceFiles] | None = None,
) -> Corpus:
    """The corpus for `plan` and `peek`. Ray is started only if much is left to tokenize."""
    inputs = Inputs(recipe, start, progress, needs_weights, listed)
    local = local or is_little_work(
        inputs.pending_bytes, inputs.measuring.pending_bytes if inputs.measuring else 0
    )
    with connect_for_data(recipe, start.run, local, progress) as cluster:
        return inputs.corpus(cluster)


def is_little_work(bytes_to_tokenize: int, bytes_to_measure: int) -> bool:
    return bytes_to_tokenize + _MEASURING_COST * bytes_to_measure <= _PREVIEW_IN_PROCESS_BYTES


def connect_for_data(
    recipe: Recipe, run: RunFolder, local: bool, progress: Progress
) -> AbstractContextManager[Cluster]:
    """Nothing is trained, so an embedded Ray takes GPUs only for a classifier."""
    classifies = any(
        one.classifier for source in recipe.data.sources.values() for one in source.scores.values()
    )
    return connect(
        run.path("logs"),
        local,
        progress.note,
        recipe.cluster,
        runs=int(classifies),
        batch_size=_ANY_ROWS if classifies else 1,
    )


def where(run: RunFolder) -> str:
    return run.uri + " (outside the job's temporary folder)" * storage.in_ray_job()


def _intact_files(run: RunFolder, frozen: Frozen | None) -> dict[str, int]:
    """The sizes of the files in the shards' folder, without those that must be rebuilt."""
    stored = intact_files(run.tokens_folder)
    damaged = (
        {*_cut_shards(frozen.corpus, stored), *_miscounted_shards(frozen.corpus, run, stored)}
        if frozen
        else ()
    )
    return {name: size for name, size in stored.items() if name not in damaged}


def _completed_tokenizer(
    tokenizer: StoredTokenizer,
    inherited: bool,
    recipe: Recipe,
    run: RunFolder,
    frozen: Frozen | None,
    progress: Progress,
) -> StoredTokenizer:
    """Add the recipe's tokens and chat template. A resumed run must end up with the tokenizer that it had."""
    markers = markers_of(recipe.data)
    if not inherited:
        tokenizer = with_markers(tokenizer, markers, run.tokens_folder)
        tokenizer = with_special_tokens(tokenizer, recipe.data.special_tokens, run.tokens_folder)
    elif missing := [marker for marker in markers if marker not in dict(tokenizer.markers)]:
        raise UserError(f"The run's tokenizer lacks the marker {missing[0]}. Start a new run from its model.")
    if frozen:
        if tokenizer.fingerprint != frozen.corpus.tokenizer.fingerprint:
            raise _lost_tokenizer(frozen, run)
        return replace(tokenizer, chat=frozen.corpus.tokenizer.chat)
    if recipe.train.spec.takes_examples:
        return with_recipes_chat(tokenizer, recipe, run.tokens_folder, progress)
    return tokenizer


def _inherited_tokenizer(frozen: Frozen, start: Start, trust_remote_code: bool) -> StoredTokenizer | None:
    """The run's stored tokenizer, or None if it is damaged. A branch in another storage gets a copy."""
    tokenizer = frozen.corpus.tokenizer
    if not trust_remote_code:  # What is stored never runs code by itself.
        tokenizer = replace(tokenizer, trust_remote_code=False)
    ours, theirs = start.run.tokens_folder, (start.owner or start.run).tokens_folder
    if is_intact(tokenizer.folder, ours):
        return tokenizer
    if not is_intact(tokenizer.folder, theirs):
        return None
    copy = storage.local_copy(storage.join(theirs, tokenizer.folder))
    storage.upload_folder(copy, storage.join(ours, tokenizer.folder))
    return tokenizer


def _unchanged_sources(
    frozen: Frozen, recipe: Recipe, branches: bool, also_curated: Collection[str]
) -> dict[str, SourceShards]:
    old, new, shards = frozen.recipe.data, recipe.data, frozen.corpus.sources
    names = [
        name for name, one in new.sources.items() if name in old.sources and old.sources[name].reads_like(one)
    ]
    if branches:
        other_copies = new.deduplicate and not names == list(old.sources) == list(new.sources)
        if other_copies or (old.deduplicate, old.decontaminate) != (new.deduplicate, new.decontaminate):
            return {}
        names = [name for name in names if shards[name].curation or name not in also_curated]
    return {name: found_again(shards[name]) for name in names}


def _absent(source: SourceShards, stored: dict[str, int]) -> str | None:
    """The name of the source's first missing shard or selection."""
    names = (shard_name(one.id) for one in (*source.train, *source.validation) if not one.prefix)
    lost = [
        *(name for name in names if name not in stored),
        *(one.file for one in source.selections if not one.is_in(stored)),
    ]
    return next(iter(lost), None)


def _cut_shards(corpus: Corpus, stored: dict[str, int]) -> list[str]:
    """Find truncated shards now, and not days into the run when a missing token is first read."""
    cut = []
    for source in corpus.sources.values():
        dtype = WORD if source.rows else token_dtype(corpus.tokenizer.vocab_size)
        for shard in (*source.train, *source.validation):
            least = body_bytes(shard.tokens, shard.documents, dtype, bool(source.rows))
            if stored.get(name := shard_name(shard.id), least) < least:
                cut.append(name)
    return cut


def _miscounted_shards(corpus: Corpus, run: RunFolder, stored: dict[str, int]) -> list[str]:
    """Find shards without a checksum whose footers disagree with run.json."""
    unchecked = {
        shard.id: shard
        for source in corpus.sources.values()
        for shard in (*source.train, *source.validation)
        if not (shard.checksum or shard.prefix) and shard_name(shard.id) in stored
    }
    cache = FooterCache(run.tokens_folder, run.name, stored)
    fitting = {
        shard.id: footer
        for shard, footer in zip(unchecked.values(), cache.read(list(unchecked)), strict=True)
        if footer and (footer.tokens, footer.documents) == (shard.tokens, shard.documents)
    }
    cache.keep(fitting)
    return [shard_name(shard_id) for shard_id in unchecked.keys() - fitting.keys()]


def _lost_tokenizer(frozen: Frozen, run: RunFolder, cause: str = "") -> UserError:
    uri = storage.join(run.tokens_folder, frozen.corpus.tokenizer.folder)
    return cannot_rebuild("tokenizer", run.tokens_folder, uri, cause)
