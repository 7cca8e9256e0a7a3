"""The base of proposers that draft from counts, with their corpus and their cross-request cache."""

import dataclasses
import os
import weakref
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, UInt8

from specbench.decode.contracts import Drafting, Proposer, Setup
from specbench.decode.history import History
from specbench.decode.vocabulary import Vocabulary
from specbench.errors import InputError, at, require_int
from specbench.ngram import native
from specbench.ngram.cache import NgramCache, checked_format
from specbench.ngram.learning import fold_finished, learn, least_room
from specbench.ngram.records import Records
from specbench.ngram.table import CELLS, CountTable
from specbench.struct import Struct, static
from specbench.system.files import file_sha256, require_writable
from specbench.system.locks import locked

DEFAULT_MEMORY_CAPACITY = 2**19
MAX_MEMORY_CAPACITY = 2**25
_NO_FILE = bytes(32)
_LAST_SAVED = weakref.WeakKeyDictionary[CountTable, bytes]()  # so that a run may be saved twice


class Learned(Struct):
    """This cross-request cache holds the counts of earlier responses, and what its file needs besides."""

    table: CountTable
    text: Any  # the file's recent text; only `blend` looks inside
    loaded_sha256: UInt8[Array, " 32"]  # of the file; not static, or each new content would compile again
    capacity: int = static()
    vocabulary: Vocabulary | None = static()
    format: str = static()


class Counting(Proposer):
    """Such a proposer can also draft from a fixed corpus, and from the responses that have finished."""

    estimates_confidence = True

    _: dataclasses.KW_ONLY
    corpus: str | None = static(default=None)
    memory: str | None = static(default=None)
    memory_capacity: int | None = static(default=None)  # in contexts; by default the file's own
    corpus_table: CountTable | None = dataclasses.field(init=False)  # set by `prepare`

    def __post_init__(self) -> None:
        object.__setattr__(self, "corpus_table", None)
        for key in ("corpus", "memory"):
            if (path := getattr(self, key)) is not None:
                if not isinstance(path, str | os.PathLike) or not os.fspath(path):
                    raise InputError(f"proposer.{key} is {path!r}; set it to the path of a file, or null.")
                object.__setattr__(self, key, str(Path(path).expanduser()))
        if self.memory_capacity is not None:
            require_int("proposer.memory_capacity", self.memory_capacity, 1, MAX_MEMORY_CAPACITY)
        if self.corpus and self.memory and Path(self.corpus).resolve() == Path(self.memory).resolve():
            raise InputError(
                f"proposer.corpus and proposer.memory both name {self.corpus}, so the run would change its "
                "fixed corpus. Give the memory a file of its own."
            )
        self.check_settings()

    def check_settings(self) -> None:
        """Refuses bad values of a subclass's own fields."""

    @property
    def longest_counted(self) -> int:
        """It looks up contexts of at most this many tokens in a table."""
        raise NotImplementedError

    @property
    def corpus_lengths(self) -> range:
        return range(1, self.longest_counted + 1)

    @property
    def learns(self) -> bool:
        return self.memory is not None

    @property
    def ngram_kernels(self) -> native.Form | None:
        """A run records the form of its inner loops. This is None if they have only one."""
        return native.form() if self.learns else None

    def drafting(self, draft_len: int) -> Drafting:
        return Drafting()

    def tables(self, memory: Learned | None) -> list[CountTable]:
        """Gives the tables in use, the cross-request cache's first."""
        return [table for table in (memory.table if memory else None, self.corpus_table) if table is not None]

    def prepare(self, setup: Setup) -> Self:
        if self.memory is not None:
            require_writable(Path(self.memory), "proposer.memory")
        if self.corpus is None:
            return self
        records = load_cache(self.corpus, "proposer.corpus", setup).records[: self.corpus_lengths[-1]]
        used = [
            part if length in self.corpus_lengths else Records.empty(length)
            for length, part in enumerate(records, 1)
        ]
        if not any(used):
            shortest, longest = self.corpus_lengths[0], self.corpus_lengths[-1]
            raise InputError(
                f"proposer.corpus: {self.corpus} has no context of {shortest} to {longest} tokens, which is "
                f"what {self.name} reads. Build it from more text, with cache.max_ngram={longest}."
            )
        return self.replace(corpus_table=CountTable.of(used))

    def load_memory(self, setup: Setup) -> Learned | None:
        if not self.learns:
            return None
        saved, digest = NgramCache(1, DEFAULT_MEMORY_CAPACITY), _sha256(self.memory)
        if self.memory is not None and Path(self.memory).exists():
            saved = load_cache(self.memory, "proposer.memory", setup)
        if saved.vocabulary and setup.vocabulary is None:
            raise InputError(
                f"proposer.memory: {self.memory} was counted with the tokenizer of "
                f"{saved.vocabulary.name}, and this run has none, so it could add foreign ids. Replay with "
                "workload.tokenizer set, or name another file."
            )
        if saved.loaded_format == "llama_cpp":  # which records no capacity
            saved.capacity = max(DEFAULT_MEMORY_CAPACITY, 2 * len(saved))
        capacity = self.memory_capacity or saved.capacity
        # Contexts longer than this proposer reads are kept and counted too: the file may serve others.
        max_ngram = max(saved.max_ngram, self.longest_counted)
        format = checked_format(Path(self.memory or ""), saved.loaded_format, max_ngram)
        cache = NgramCache(max_ngram, capacity, saved.eviction)
        cache.merge(saved)
        room = min(capacity, MAX_MEMORY_CAPACITY) + sum(map(len, cache.records)) // CELLS
        room += capacity // 16 + least_room(max_ngram)  # for followers that spill
        table = CountTable.of(cache.records, room, cache.eviction == "least_recent")
        text, loaded = jax.device_put((saved.recent_text, np.frombuffer(digest, np.uint8)))
        return Learned(table, text, loaded, capacity, saved.vocabulary or setup.vocabulary, format)

    def save_memory(self, memory: Learned | None, setup: Setup) -> None:
        if self.memory is None or memory is None:
            return
        eviction = "least_recent" if memory.table.evicts_least_recent else "least_frequent"
        cache = NgramCache.of_records(memory.table.records(), memory.capacity, eviction, memory.vocabulary)
        cache.recent_text = np.array(memory.text)
        with locked(Path(self.memory), "proposer.memory"):
            expected = _LAST_SAVED.get(memory.table, np.asarray(memory.loaded_sha256).tobytes())
            if _sha256(self.memory) not in (expected, _NO_FILE):
                raise InputError(
                    f"proposer.memory: {self.memory} has changed since this run loaded it, and saving would "
                    "lose those counts. Run again to add to them, or give each run a file of its own."
                )
            cache.save(self.memory, memory.format)
            _LAST_SAVED[memory.table] = _sha256(self.memory)

    def init(self, setup: Setup, memory: Learned | None) -> Any:
        return memory

    def memory_in(self, state: Any) -> Learned | None:
        return state

    def finish(self, state: Any, history: History, finished: Bool[Array, " rows"]) -> Any:
        if state is None:
            return None
        return state.replace(table=fold_finished(learn, state.table, history, finished))


def _sha256(path: str | None) -> bytes:
    digest = path and file_sha256(Path(path))
    return bytes.fromhex(digest) if digest else _NO_FILE


def load_cache(path: str, key: str, setup: Setup) -> NgramCache:
    with at(key):
        cache = NgramCache.load(path)
        known = setup.has_logits or setup.vocabulary is not None
        cache.check_vocabulary(setup.vocabulary, path, setup.vocab_size if known else None)
    return cache
