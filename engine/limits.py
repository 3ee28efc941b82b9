"""Bounds on requests, far above real use. docs/limits.md lists them."""

SAMPLES = 4096
WIDTHS = 4096  # items in a per-step `beam_width` list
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
FREE_TOKENS = 1024  # default number of tokens before `constrain_after`'s marker is forced
FEW_TEXTS = 64  # Up to this many, a grammar's texts are listed, even for a narrower beam.
INLINE_ENTRIES = 100_000
HISTORY = 50_000  # ids
HEALED_ENTRIES = 1000  # A catalog up to this size is spelled anew for a prompt that ends mid-token.
ENTRY_TOKENS = 1024
ENTRY_CHARACTERS = 16 * 1024
CATALOG_PREFIX_CHARACTERS = 64  # The prefix is tokenized with every entry.
GRAMMAR_CHARACTERS = 256 * 1024
GRAMMAR_SECONDS = 0.5  # CPU time to compile one grammar
FORCED_BYTES = 16 * 1024  # consecutive bytes that a grammar or `force_prefix` may force
RESPONSE_VALUES = 4_000_000  # tokens and log-probabilities that a response may come to hold
TRACE_NODES = 100_000
RESPONSE_ENTRY_BYTES = 256 << 20  # memory for the ids and attributes that a response may name
CANDIDATES = 4_000_000  # beam candidates that one step may have to rank
LENGTH_PENALTY = 32
PREDICTION_CHARACTERS = 64  # characters of a `prediction` that are read per output token
RANK_RESULTS = 100_000
RANK_ROWS = 4096  # a ranking's default budget of logit rows, beyond what its results alone take
MAX_ROWS = 1_000_000
NUMBER = 2**53  # Attributes are kept as doubles, which hold every integer up to this.
ATTRIBUTES = 128  # per catalog
ATTRIBUTE_NAME = 128  # characters
ATTRIBUTE_BYTES = 32 * 1024  # all of one entry's strings, plus one byte per list item
FILTER_DEPTH = 8  # nesting of $and and $or
FILTER_CONDITIONS = 64  # This and the next two are totals over a request's filters.
FILTER_VALUES = 10_000
FILTER_CHARACTERS = 256 * 1024
BOOSTS = 32
BOOST = 1_000_000  # the greatest `by`
CAPS = 8  # attributes in `max_per`
BASELINE_PROMPTS = 128
BASELINE_ENTRIES = 10_000  # Every one is scored after each of those prompts.
PAGE_ENTRIES = 10_000
SEARCH_WORDS = 16
SEARCH_CHARACTERS = 256
SEARCHED_ENTRIES = 65_536  # by one page, so that each is quick and a client can stop in between

# These are shared by all requests. A request that finds no room waits its turn.
GRAMMAR_COMPILERS = 2  # child processes
TABLE_BYTES = 256 << 20  # for the large tables of `stop`, `require`, `boost` and `max_per`
SEARCH_BYTES = 512 << 20  # memory for large searches and their responses
# Up to so many characters to read or values to write take about 50 ms, and wait behind no more.
LIGHT_WORK = 1 << 16

BASELINE_BYTES = 64 << 20  # of the baselines that are kept, and as much for those being computed
