"""The built-in corpus: the running Python's documentation and source code, and automata."""

import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from phi_core.data.automata import Automaton
from phi_core.data.corpus.stored import Corpus, Document, Source
from phi_core.schemas.corpora import BUILTIN_SOURCES

MAX_TOPIC_CHARS = 30_000
MODULE_EXCERPT_CHARS = 4_000
AUTOMATON_COUNT = 60


def list_prose_documents() -> list[str]:
    """Return the language reference's topics, except the long ones that duplicate others."""
    return [text for _, text in sorted(topics.items()) if len(text) < MAX_TOPIC_CHARS]


def list_code_documents() -> list[str]:
    """Return an excerpt of each standard library module, from after its licence and imports."""
    excerpts = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        text = path.read_text(encoding="utf-8", errors="replace")
        start = text.find("\n\n", len(text) // 3) + 2
        excerpts.append(text[start : start + MODULE_EXCERPT_CHARS].rpartition("\n")[0])
    return [excerpt for excerpt in excerpts if excerpt]


def build_builtin_corpus() -> Corpus:
    """Build the corpus that a sweep uses by default. Its content depends on the Python version."""
    rng = random.Random(0)
    automaton_texts = [Automaton.draw(rng).sample_text(rng) for _ in range(AUTOMATON_COUNT)]
    source_texts = list_prose_documents(), list_code_documents(), automaton_texts
    return Corpus.from_sources(
        Source(name, map(Document, texts))
        for name, texts in zip(BUILTIN_SOURCES, source_texts, strict=True)
    )
