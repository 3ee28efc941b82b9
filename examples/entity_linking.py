"""Links an ambiguous name to an entry of a catalog. No other answer can come back."""

import csv
from pathlib import Path

from hornbeam.engine import Engine, RankParams

MENTIONS = [
    ("Mercury", "Mercury orbits the Sun in 88 days."),
    ("Mercury", "Mercury sang with Queen at Live Aid."),
    ("Java", "Jakarta lies on the coast of Java."),
    ("Java", "The compiler rejects my Java code."),
    ("Amazon", "Amazon delivered my parcel late."),
    ("Amazon", "We paddled down the Amazon."),
]
# The engine computes these lines once, and later prompts reuse them from its cache.
SHOTS = """\
"Paris fell in love with Helen of Troy." Here, Paris is the prince Paris
"Apple released a new phone." Here, Apple is the company Apple
"We hiked in Georgia, near Tbilisi." Here, Georgia is the country Georgia
"""


def main() -> None:
    with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
        with Path(__file__).with_name("entities.csv").open(encoding="utf-8-sig") as file:
            engine.catalogs.put("entities", csv.DictReader(file))
        params = RankParams(catalog="entities", n=2)
        for name, text in MENTIONS:
            ranking = engine.rank_sync(f'{SHOTS}"{text}" Here, {name} is', params)
            print(text)
            for result in ranking.results:
                print(f"{result.probability:9.1%}  {result.entry}")


if __name__ == "__main__":
    main()
