"""Seeded requests that combine fields at and near their limits, with repeats, for every route."""

import random
import string
from dataclasses import dataclass

from hornbeam.app.routes.tokens import MAX_TOKENS
from hornbeam.app.wire.messages import MAX_ITEMS
from hornbeam.app.wire.openai import MAX_PROMPTS
from hornbeam.engine import limits

VOCABULARY, CONTEXT = 150_000, 4096
CATALOG, CATALOG_SIZE = "items", 20_000  # The server has this one from the start.
_FIRST_TOKEN = 3  # after the special ones
_LIST_CHARACTERS = 4 << 20  # of one list of texts, so that most bodies stay within their limit
_WORDS = ["".join(random.Random(n).choices(string.ascii_lowercase, k=5)) for n in range(4096)]
_PROSE = " ".join(_WORDS) * 400


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    body: dict | None = None
    rows: int = 0  # of logits, at most


def item(number: int) -> dict:
    tokens = [_FIRST_TOKEN + number // 32**level % 32 for level in (2, 1, 0)]
    return {"id": number, "token_ids": tokens, "attributes": {"price": number % 100}}


class Extremes(random.Random):
    def call(self) -> Call:
        routes = {self.generate: 30, self.completion: 18, self.chat: 12, self.rank: 20}
        routes |= {self.patch: 8, self.upload: 4, self.read: 3, self.tokenizer: 5}
        return self.choices(list(routes), list(routes.values()))[0]()

    # Sizes and texts

    def size(self, limit: int) -> int:
        """At the limit, just past it, or of any order of magnitude below."""
        return self.choices([limit, limit + 1, int(limit ** self.random() ** 2)], [6, 1, 93])[0]

    def some(self, make, count: int) -> list:
        """All different, a few over and over, or all the same."""
        distinct = [make() for _ in range(min(count, self.choice([1, 7, count])))]
        return (distinct * (count // len(distinct) + 1))[:count]

    def text(self, length: int) -> str:
        start = 6 * self.randrange(len(_WORDS))
        return "a" * length if self.random() < 0.1 else _PROSE[start : start + length]

    def texts(self, most: int, longest: int) -> list[str]:
        count = self.size(most)
        length = min(self.size(longest), _LIST_CHARACTERS // count)
        return self.some(lambda: self.text(length), count)

    def token(self) -> int:
        return self.randrange(_FIRST_TOKEN, VOCABULARY)

    def tokens(self, most: int) -> list[int]:
        return self.some(self.token, self.size(most))

    def ids(self) -> list[int]:
        return self.some(lambda: self.randrange(CATALOG_SIZE), self.size(limits.INLINE_ENTRIES))

    def mix(self, makers: list, most: int) -> dict:
        """The fields of up to `most` of these."""
        chosen = self.sample(makers, self.randint(1, most))
        return {name: value for make in chosen for name, value in make().items()}

    # Parts of a request

    def prompt(self) -> str | list[int]:
        most = self.choice([16, 16, CONTEXT - 8])
        return self.tokens(most) if self.random() < 0.5 else self.text(self.size(most))

    def heavy_entry(self) -> dict:
        """Every output that names it repeats its id and attributes."""
        makers = [
            lambda: {"id": self.text(self.size(1 << 20))},
            lambda: {"attributes": {"tags": ["a"] * self.size(limits.ATTRIBUTE_BYTES // 2)}},
            lambda: {"attributes": dict.fromkeys(_WORDS[: self.size(limits.ATTRIBUTES)], 0.5)},
        ]
        return {"token_ids": [self.token()]} | self.mix(makers, 2)

    def entries(self) -> list:
        if self.random() < 0.2:
            return self.some(self.heavy_entry, self.size(8))
        if self.random() < 0.6:
            return self.texts(limits.INLINE_ENTRIES, self.choice([24, limits.ENTRY_CHARACTERS]))
        count = self.size(limits.INLINE_ENTRIES)
        most = max(1, min(limits.ENTRY_TOKENS, 300_000 // count))
        return self.some(lambda: self.tokens(most), count)

    def filter(self) -> dict:
        count = self.size(limits.FILTER_CONDITIONS)
        values = max(1, self.size(limits.FILTER_VALUES) // count)
        return {"$or": [{"price": {"$in": list(range(n, n + values))}} for n in range(count)]}

    def narrowing(self) -> dict:
        lists = [lambda: {"include": self.ids()}, lambda: {"exclude": self.ids()}]
        return self.mix([*lists, lambda: {"filter": self.filter()}, dict], 2)

    def processors(self) -> dict:
        def inline():
            entries = self.entries()
            return {"entries": [*entries, "other"], "exclude": self.choice([[], entries])}

        def phrases():
            count = self.size(limits.PHRASES)
            length = max(1, self.size(limits.PHRASE_BYTES) // count)
            return {"phrases": self.some(lambda: self.text(length), count)}

        def schema():
            return {
                "schema": {"properties": {key: {"enum": [1, 2]} for key in self.texts(500, 16)}}
            }

        def choices():
            return self.text(self.size(limits.GRAMMAR_CHARACTERS - 20)).strip()

        kinds = [
            ("catalog", inline),
            ("catalog", lambda: {"entries": [self.heavy_entry()]}),
            ("catalog", lambda: {"name": CATALOG, **self.narrowing()}),
            ("bad_words", lambda: {"words": self.texts(limits.BAD_WORDS, 256)}),
            ("ban_tokens", lambda: {"token_ids": self.tokens(VOCABULARY)}),
            ("no_repeat_ngram", lambda: {"size": self.size(limits.NGRAM)}),
            ("force_prefix", lambda: {"text": self.text(self.size(limits.FORCED_BYTES))}),
            ("require", phrases),
            ("json_schema", schema),
            ("regex", lambda: {"pattern": choices().replace(" ", "|")}),
            ("grammar", lambda: {"lark": 'start: "' + choices().replace(" ", '"|"') + '"'}),
        ]
        name, make = self.choice(kinds)
        count = self.size(limits.PROCESSORS) if self.random() < 0.2 else 1
        specs = [{"name": name, "args": make()}] * count
        if self.random() < 0.2:
            name, make = self.choice(kinds)
            specs[-1:] = [*specs[-1:] * (count == 1), {"name": name, "args": make()}]
        return {"logits_processors": specs}

    def search(self, *more) -> tuple[dict, int]:
        """Fields that all three generating routes have, and the most rows that they take."""
        width = self.size(limits.SAMPLES if self.random() < 0.1 else 16)
        steps = self.size(CONTEXT // 2 if self.random() < 0.03 else 4)
        searches = [
            {"temperature": 0},
            {"beam_width": width},
            {"beam_width": [width] * self.size(limits.WIDTHS)},
            {"beam_width": width, "beam_groups": width, "diversity_penalty": 1e6},
            {"n": width, "temperature": 1, "seed": 1},
            {"n": width, "temperature": 1e6, "seed": 1, "top_p": 0.99, "min_p": 1e-9},
            {"beam_width": width, "stochastic_beams": True, "temperature": 1, "seed": 1},
        ]
        search = self.choices(searches, [3, 4, 1, 1, 3, 1, 1])[0]
        makers = [
            *[self.processors] * 6,
            lambda: {"stop": self.texts(limits.STOPS, limits.STOP_BYTES)},
            lambda: {"stop_token_ids": self.tokens(limits.STOP_TOKENS)},
            lambda: {"logit_bias": dict.fromkeys(self.tokens(VOCABULARY), -1e6)},
            lambda: {"allowed_token_ids": self.tokens(VOCABULARY)},
            lambda: {"repetition_penalty": 1000, "frequency_penalty": 100},
            lambda: {"cache_salt": self.text(self.size(7 << 20))},
            lambda: {"trace": True},
            *more,
        ]
        fields = search | {"max_tokens": steps, "stream": self.random() < 0.3} | self.mix(makers, 3)
        if len(search) == 1 and "temperature" in search:
            return fields | {"prediction": self.text(self.size(1 << 20))}, steps
        return fields, width * steps

    # Routes

    def generate(self) -> Call:
        fields, rows = self.search(
            lambda: {"logprobs": self.size(limits.LOGPROBS)},
            lambda: {"prompt_logprobs": self.size(limits.LOGPROBS)},
        )
        prompt = self.prompt()
        rows += len(prompt) * ("prompt_logprobs" in fields)
        return Call("POST", "/generate", fields | {"prompt": prompt}, rows)

    def completion(self) -> Call:
        fields, rows = self.search(
            lambda: {"logprobs": self.size(limits.LOGPROBS), "echo": self.random() < 0.5}
        )
        prompts = self.some(self.prompt, self.size(self.choice([2, MAX_PROMPTS])))
        rows = rows * len(prompts) + sum(map(len, prompts)) // (1 if fields.get("echo") else 16)
        return Call("POST", "/v1/completions", fields | {"prompt": prompts}, rows)

    def chat(self) -> Call:
        def tools():
            names = [f"tool{number}" for number in range(self.size(128))]
            listed = [{"type": "function", "function": {"name": name}} for name in names]
            return {"tools": listed, "tool_choice": "required"}

        fields, rows = self.search(
            tools, lambda: {"logprobs": True, "top_logprobs": self.size(limits.LOGPROBS)}
        )
        texts = self.texts(self.choice([4, 4, MAX_ITEMS]), 64)
        fields["messages"] = [{"role": "user", "content": text} for text in texts]
        return Call("POST", "/v1/chat/completions", fields, rows)

    def rank(self) -> Call:
        def boost():
            kinds = [
                lambda: {"by": self.uniform(-limits.BOOST, limits.BOOST), "attribute": "price"},
                lambda: {"by": -1, "filter": {"price": self.randrange(100)}},
                lambda: {"by": -1, "entries": self.ids()},
            ]
            return {"boost": self.some(self.choice(kinds), self.size(limits.BOOSTS))}

        def history():
            ids = self.some(lambda: self.randrange(CATALOG_SIZE), self.size(limits.HISTORY))
            return {"prompt": None, "history": ids, "exclude_history": self.random() < 0.5}

        def cap():
            return {"max_per": {"price": self.size(limits.RANK_RESULTS)}}

        if self.random() < 0.5:
            fields = {"candidates": self.entries()}
            if self.random() < 0.1:
                fields["baseline"] = self.texts(limits.BASELINE_PROMPTS, 16)
        else:
            fields = {"catalog": CATALOG} | self.mix([self.narrowing, boost, history, cap], 3)
        rows = self.size(limits.MAX_ROWS if self.random() < 0.05 else 64)
        sizes = {"n": self.size(limits.RANK_RESULTS), "max_rows": rows}
        rows += len(fields.get("baseline", ())) * len(fields.get("candidates", ()))
        return Call("POST", "/rank", {"prompt": self.prompt()} | fields | sizes, rows)

    def patch(self) -> Call:
        """Every id of the catalog stays in it."""

        def attributes():
            note = self.text(self.size(limits.ATTRIBUTE_BYTES))
            return {"upsert": [{"id": n, "attributes": {"note": note}} for n in self.ids()[:100]]}

        makers = [
            lambda: {"upsert": list(map(item, set(self.ids())))},
            lambda: {"upsert": list(map(item, self.ids()))},
            lambda: {"delete": [CATALOG_SIZE + number for number in self.ids()]},
            attributes,
        ]
        return Call("PATCH", f"/catalogs/{CATALOG}", self.mix(makers, 2))

    def upload(self) -> Call:
        if self.random() < 0.2:
            return Call("DELETE", "/catalogs/upload")
        prefixes = self.texts(8, limits.CATALOG_PREFIX_CHARACTERS) if self.random() < 0.3 else None
        return Call("PUT", "/catalogs/upload", {"entries": self.entries(), "prefixes": prefixes})

    def read(self) -> Call:
        page = f"/catalogs/{CATALOG}/entries?limit={self.size(limits.PAGE_ENTRIES)}"
        return Call("GET", self.choice([page, page, "/catalogs", "/metrics", "/v1/models"]))

    def tokenizer(self) -> Call:
        if self.random() < 0.5:
            return Call("POST", "/detokenize", {"tokens": self.tokens(MAX_TOKENS)})
        return Call("POST", "/tokenize", {"prompt": self.text(self.size(7 << 20))})
