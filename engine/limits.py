"""Bounds on requests, far above real use. docs/limits.md lists them."""

SAMPLES = 4096
WIDTHS = 4096  # in a list with one for each step
LOGPROBS = 100
STOPS = 64
STOP_BYTES = 256
STOP_TOKENS = 256
PROCESSORS = 32
NGRAM = 256
PHRASES = 32
PHRASE_BYTES = 2048  # all the phrases of one `require` together
REQUIRED_BYTES = 8192  # all the phrases of a request together
BAD_WORDS = 10_000
BAD_WORD_CHARACTERS = 256
MARKER_BYTES = 256
FREE_TOKENS = 1024  # before `constrain_after`'s marker is forced, by default
FEW_TEXTS = 64  # Up to this many, a grammar's texts are listed, even for a narrower beam.
INLINE_ENTRIES = 100_000
ENTRY_TOKENS = 1024
ENTRY_CHARACTERS = 16 * 1024
CATALOG_PREFIX_CHARACTERS = 64  # It is tokenized with every entry.
GRAMMAR_CHARACTERS = 256 * 1024
GRAMMAR_SECONDS = 0.5  # of processor time, to compile one
FORCED_BYTES = 16 * 1024  # that a grammar or `force_prefix` may dictate in a row
RESPONSE_VALUES = 4_000_000  # tokens and log-probabilities that a response may come to hold
TRACE_NODES = 100_000
CANDIDATES = 4_000_000  # that one step may have to rank
LENGTH_PENALTY = 32
PREDICTION_CHARACTERS = 64  # that are read for each token of the output
RANK_RESULTS = 100_000
RANK_ROWS = 4096  # that a ranking may spend by default, beyond what its results alone would take
MAX_ROWS = 1_000_000
NUMBER = 2**53  # Attributes are kept as doubles, which hold every integer up to this.
ATTRIBUTES = 128  # of a catalog
ATTRIBUTE_NAME = 128  # characters
ATTRIBUTE_BYTES = 32 * 1024  # of one entry's strings together, and one for each item of a list
FILTER_DEPTH = 8  # of $and and $or
FILTER_CONDITIONS = 64  # in all of a request's filters, as are the next two
FILTER_VALUES = 10_000
FILTER_CHARACTERS = 256 * 1024
BOOSTS = 32
BOOST = 1_000_000  # the greatest `by`
PAGE_ENTRIES = 10_000

# For all requests together. One that finds no room waits its turn.
GRAMMAR_COMPILERS = 2  # child processes
TABLE_BYTES = 256 << 20  # of large tables for `stop` and `require`
